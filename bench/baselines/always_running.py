"""One always-running bare runsc sandbox for each agent. Run as a module, it prints its curves."""

from __future__ import annotations

import itertools
import subprocess
import sys
from pathlib import Path
from statistics import median

import msgspec

from bench.agent_load import PROGRAM, Agent, Curves, Plan, measure_alone, search
from bench.baselines.runsc_only import Job, Sandbox
from bench.usage import machine_memory
from substrate.worker.sandbox.namespaces import in_namespaces

SIZED_ON = 3  # Sandboxes, whose median size says how many fit.


def curves(folder: Path, plan: Plan) -> Curves:
    command = in_namespaces(
        [sys.executable, "-m", __spec__.name, str(folder), msgspec.json.encode(plan).decode()]
    )
    return msgspec.json.decode(subprocess.check_output(command, cwd=Path(__file__).parents[2]), type=Curves)


def _measure(folder: str, plan: Plan) -> Curves:
    running: list[tuple[Sandbox, Agent]] = []

    def start(number: int) -> tuple[Sandbox, Agent]:
        sandbox = Sandbox(Job(f"{folder}/{number}", PROGRAM, 0))
        sandbox.runsc("create", new=True)
        sandbox.attach()
        sandbox.runsc("start")
        agent = Agent(lambda: (sandbox.request(plan.path), False))
        agent.step()
        return sandbox, agent

    def agents(count: int) -> list[Agent]:
        while len(running) > count:  # An idle sandbox uses CPU too.
            running.pop()[0].remove()
        while len(running) < count:
            running.append(start(next(numbers)))
        return [agent for _, agent in running]

    numbers = itertools.count()
    alone = measure_alone(agents(1)[0], plan)
    growth = []
    for count in range(2, 2 + SIZED_ON):  # The first sandbox also paid for what all share.
        before = machine_memory()
        agents(count)
        growth.append(machine_memory() - before)
    fitting = max(1, int(plan.memory / median(growth)))
    return search(agents, plan, alone, alone.p50, fitting, min(fitting, plan.most))


if __name__ == "__main__":  # The sandboxes end with our namespaces.
    print(msgspec.json.encode(_measure(sys.argv[1], msgspec.json.decode(sys.argv[2], type=Plan))).decode())
