"""Many agents that wait for a slow model, on few slots, against the least that it takes if each keeps one."""

from __future__ import annotations

from collections.abc import Sequence

from ax_api.demo.agents import python_packages, run_agents
from bench.harness import Bench, machine_cpu_seconds
from substrate.client.endpoint import Endpoint

AGENTS, CALLS, THINKING_SECONDS = 64, 3, 40
QUICK = 8, 2, 10
WORKERS, SLOTS = 2, 2
TARGET = 1 / 6


def run(bench: Bench, counts: Sequence[int] = (AGENTS,)) -> None:
    for scale in [QUICK] if bench.quick else [(count, CALLS, THINKING_SECONDS) for count in counts]:
        measure(bench, *scale)


def measure(bench: Bench, agents: int, calls: int, thinking: float) -> None:
    packages = python_packages("anthropic", report=print)
    with bench.cluster(workers=WORKERS, slots=SLOTS, allow_loopback=True) as (cluster, _):
        cpu = machine_cpu_seconds()
        outcome = run_agents(Endpoint.of_home(cluster.home), packages, agents, calls, thinking)
        cpu = machine_cpu_seconds() - cpu
    if outcome.wrong or outcome.calls != agents * calls:
        raise RuntimeError(f"{outcome.calls} calls, of {agents * calls}: {outcome.wrong[:5]}")
    bench.compare(
        f"{agents} agents, {calls} calls of {thinking} s each, on {WORKERS * SLOTS} slots (gvisor)",
        "s",
        outcome.seconds,
        outcome.unparked_seconds,
        "the floor if each kept its slot",
        at_most=TARGET if agents == AGENTS else None,
    )
    bench.compare(
        f"{agents} agents: snapshots for each model call", "snapshots", outcome.suspends / outcome.calls
    )
    bench.compare(f"{agents} agents: the machine's CPU time for each", "s", cpu / agents)
