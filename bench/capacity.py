"""How many mostly idle agents the machine carries: us against one always-running sandbox for each.

A count is carried if under 1% of steps fail, and their p95 is within 1.5 times, or 250 ms, of one agent's.
"""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from bench.agent_load import PROGRAM, Agent, Curves, Plan, Point, limit, measure_alone, search
from bench.baselines import always_running
from bench.harness import Bench
from bench.usage import MIB, family, memory_outside, own_memory, sampled, total
from substrate.client.blocking import Actor
from substrate.model.settings import Settings

IDLE_SHARES = (0.87, 0.99)
TARGETS = {0.99: 10}
MEMORY_MIB = 2048
POINT_SECONDS = 40
MOST_AGENTS = 2000
LEAST_FOR_A_WORKER = 192 * MIB
BASELINE = "always running"


def request_step(actor: Actor, path: str) -> tuple[dict[str, Any], bool]:
    reply = actor.request("POST", path, content=b"01234567")
    return reply.json(), reply.headers["ate-tier"] not in ("running", "frozen")


def ours(bench: Bench, plan: Plan, theirs: Curves) -> Curves:
    idle, workers = memory_outside(bench.s3.pid), Settings.workers
    settings = {"home": bench.scratch / "capacity", "store": bench.s3.url()}
    with bench.cluster(**settings) as (cluster, client):
        own = total(family(cluster.process.pid), lambda each: own_memory(each.pid))
        client.create_template("agent", command=["python3", "-c", PROGRAM], port=8080, golden=True)
    # The baseline has no server, Ray, Redis or workers, so ours come out of the same memory.
    if (memory := int(plan.memory - own) // workers) < LEAST_FOR_A_WORKER:
        raise RuntimeError(
            f"the cluster itself takes {own / MIB:.0f} MiB, which leaves too little for agents"
        )
    everyone: list[tuple[Actor, Agent]] = []
    with (
        bench.cluster(memory=memory, **settings) as (_, client),
        ThreadPoolExecutor(plan.cores) as threads,
        sampled(lambda: memory_outside(bench.s3.pid), 1) as used,
    ):

        def start(_: int) -> tuple[Actor, Agent]:
            actor = client.create(template="agent", labels={"bench": "capacity"})
            agent = Agent(partial(request_step, actor, plan.path))
            agent.step()
            return actor, agent

        def agents(count: int) -> list[Agent]:
            while len(everyone) > count:
                everyone.pop()[0].delete()
            everyone.extend(threads.map(start, range(len(everyone), count)))
            return [agent for _, agent in everyone]

        alone = measure_alone(agents(1)[0], plan)
        curves = search(agents, plan, alone, theirs.alone.p50, theirs.fitting, plan.most)
        client.delete_actors({"bench": "capacity"})
    bench.series["notes"].append(
        f"Our own processes took {own / MIB:.0f} MiB, which left `--memory` {memory / MIB:.0f} MiB for each "
        f"of {workers} workers. The machine's memory rose by {(max(used) - idle) / MIB:.0f} MiB at most. "
        "Neither side is charged for the page cache, from which our wakes read their snapshots."
    )
    return curves


def carried(alone: Point, points: list[Point]) -> int:
    return max((point.agents for point in points if point.passes(alone)), default=1)


def ending(curves: Curves, points: list[Point]) -> str:
    last = points[-1]
    if last.passes(curves.alone):
        cause = "memory, which holds no more" if last.agents == curves.fitting else "the search's own limit"
    elif last.p95 <= limit(curves.alone):
        cause = "failures"
    else:
        cause = "the CPU time of saves and restores, for want of memory" if last.restored > 0.05 else "CPU"
    return (
        f"ended by {cause}. At {last.agents} agents, {last.steps} steps had p95 {1000 * last.p95:.0f} ms "
        f"against a limit of {1000 * limit(curves.alone):.0f}; {last.restored:.0%} needed a restore, "
        f"{last.failed:.0%} failed, and the cores were {last.cpu:.0%} busy."
    )


def run(
    bench: Bench, memory_mib: int = MEMORY_MIB, point_seconds: float = POINT_SECONDS, edits: int = 1
) -> None:
    cores = len(os.sched_getaffinity(0))
    plan = Plan(IDLE_SHARES, point_seconds, memory_mib * MIB, cores, MOST_AGENTS, edits)
    if bench.quick:
        plan = Plan((0.5, 0.87), 2, plan.memory, cores, 3, edits)
    notes = bench.series["notes"] = [
        f"Each side had {memory_mib} MiB. A step tested {edits} of the modules. "
        f"A point lasted {plan.seconds:g} s, or one pause if that is longer."
    ]
    theirs = always_running.curves(bench.scratch / "always-running", plan)
    sides = {"ours": ours(bench, plan, theirs), BASELINE: theirs}
    bench.compare(
        "A step of one agent alone, p95",
        "ms",
        1000 * sides["ours"].alone.p95,
        1000 * theirs.alone.p95,
        BASELINE,
    )
    plot = bench.series["capacity"] = []
    for index, idle in enumerate(plan.idle_shares):
        most, most_running = (carried(side.alone, side.points[index]) for side in sides.values())
        name = f"Agents carried, {idle:.0%} idle, in {memory_mib} MiB"
        bench.compare(name, "", most, most_running, BASELINE, at_least=TARGETS.get(idle))
        notes.append(
            f"At {idle:.0%} idle, the steps of {cores / (1 - idle):.0f} agents would fill the cores."
        )
        for label, side in sides.items():
            notes.append(f"{idle:.0%} idle, {label}: {ending(side, side.points[index])}")
            points = [asdict(point) for point in (side.alone, *side.points[index])]
            full = label == BASELINE and points[-1]["agents"] == side.fitting
            plot.append(
                {
                    "side": label,
                    "idle": idle,
                    "limit": limit(side.alone),
                    "points": points,
                    "memory_full": full,
                }
            )
    print(*(f"  {note}" for note in notes), sep="\n")
