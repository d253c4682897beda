"""Drives agents that take steps between pauses, and searches for how many a system carries."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.resources import files
from random import Random
from typing import Any

from bench.harness import machine_cpu_seconds, percentile
from bench.locust.programs import WrongState
from substrate.errors import Error

PROGRAM = files("bench").joinpath("agent_server.py").read_text()
GROWTH = 1.5  # From one point of a curve to the next.
MOST_FAILURES = 0.01


@dataclass
class Agent:
    request: Callable[[], tuple[Mapping[str, Any], bool]]  # A step's answer, and whether it was restored.
    steps: int = 0
    sent: int = 0

    def step(self) -> tuple[float, bool]:
        """Its seconds, which are infinite if it failed, and whether it had to be restored first."""
        began = time.perf_counter()
        self.sent += 1
        try:
            answer, restored = self.request()
        except (Error, OSError):
            return math.inf, False
        if not (answer["right"] and self.steps < answer["count"] <= self.sent):
            raise WrongState(f"after {self.steps} steps, an agent answered {answer}")
        self.steps = answer["count"]
        return time.perf_counter() - began, restored


@dataclass(frozen=True)
class Point:
    agents: int
    steps: int
    p50: float
    p95: float
    failed: float  # These three are shares: of the steps, of the steps, and of the machine's CPU.
    restored: float
    cpu: float

    def passes(self, alone: Point) -> bool:
        return self.p95 <= limit(alone) and self.failed < MOST_FAILURES


def limit(alone: Point) -> float:
    return max(1.5 * alone.p95, alone.p95 + 0.25)


def measure(agents: Sequence[Agent], pause: float, seconds: float, cores: int) -> Point:
    """Agents arrive at random within one pause. Each pause is from half to 1.5 times `pause`."""
    began, cpu = time.monotonic(), machine_cpu_seconds()
    end = began + max(seconds, pause)

    def work(number: int) -> list[tuple[float, bool]]:
        random, steps = Random(f"{len(agents)} {number}"), []
        due = began + random.uniform(0, pause)
        while due < end:
            time.sleep(max(0, due - time.monotonic()))
            steps.append(agents[number].step())
            due = time.monotonic() + pause * random.uniform(0.5, 1.5)
        return steps

    with ThreadPoolExecutor(len(agents)) as threads:
        steps = [step for each in threads.map(work, range(len(agents))) for step in each]
    answered = [seconds for seconds, _ in steps if seconds < math.inf]
    if not answered:
        raise RuntimeError(f"all {len(steps)} steps of {len(agents)} agents failed")
    return Point(
        len(agents),
        len(steps),
        percentile(answered, 0.5),
        percentile(answered, 0.95),
        1 - len(answered) / len(steps),
        sum(restored for _, restored in steps) / len(steps),
        (machine_cpu_seconds() - cpu) / (time.monotonic() - began) / cores,
    )


def counts(first: int, most: int) -> Iterator[int]:
    while first < most:
        yield first
        first = math.ceil(first * GROWTH)
    yield most


@dataclass(frozen=True)
class Plan:
    idle_shares: Sequence[float]  # In rising order, so that the number of agents seldom falls.
    seconds: float  # Of one point.
    memory: int
    cores: int
    most: int  # No curve goes past this many agents.
    edits: int = 1  # In a step.

    @property
    def path(self) -> str:
        return f"/step/{self.edits}"


@dataclass(frozen=True)
class Curves:
    alone: Point
    points: list[list[Point]]  # For each idle share.
    fitting: int  # How many always-running sandboxes the memory holds.


def measure_alone(agent: Agent, plan: Plan) -> Point:
    return measure([agent], 0.1, plan.seconds / 5, plan.cores)


def search(
    agents: Callable[[int], Sequence[Agent]], plan: Plan, alone: Point, step: float, fitting: int, most: int
) -> Curves:
    """Measure more and more agents, until a point fails. Pauses are in proportion to `step` seconds."""

    def point(count: int, idle: float) -> Point:
        chosen = agents(count)
        for agent in chosen:  # Or one that the point before left stored would count against this one.
            agent.step()
        return measure(chosen, step * idle / (1 - idle), plan.seconds, plan.cores)

    curves = []
    for idle in plan.idle_shares:
        points: list[Point] = []
        # Start where steps alone would take a fifth of the cores, or where memory is full if that is sooner.
        for count in counts(min(fitting, math.ceil(plan.cores / 5 / (1 - idle))), most):
            points.append(point(count, idle))
            if not points[-1].passes(alone):
                break
        if not points[0].passes(alone) and (half := points[0].agents // 2) > 1:
            points.insert(0, point(half, idle))
        curves.append(points)
    return Curves(alone, curves, fitting)
