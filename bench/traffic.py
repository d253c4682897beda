"""250 small servers under 8 callers with Zipf popularity: us against release 0.1.0, with default settings.

Then the same servers when only half of them fit in memory, and when only 8 do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import mean, median

from ax_api.demo.job import COUNTER, COUNTER_PORT
from bench import released
from bench.callers import Callers, CounterState, Served
from bench.harness import Bench, percentile
from bench.traces import zipf_weights
from bench.usage import MIB, memory_outside, sampled
from substrate.client.blocking import Client
from substrate.model.settings import Settings

CALLERS = 8
EXPONENT = 1.0
TIERS = ("running", "frozen", "cached", "stored")
SAMPLE_SECONDS = 2


@dataclass(frozen=True)
class Scale:
    servers: int
    fewest: int
    warm_up: float  # Seconds, after which the residents are the popular ones.
    seconds: float  # Longer than the interval between saves.


FULL, QUICK = Scale(250, 8, 10, 65), Scale(12, 4, 1, 3)

# Run by each side's own client.
_CREATE = f"""
import substrate, sys
with substrate.connect() as client:
    client.create_template("counter", command={COUNTER!r}, port={COUNTER_PORT}, golden=True)
    for name in sys.argv[1:]:
        client.create(name, template="counter")
"""


@dataclass(frozen=True)
class Run:
    served: Served
    memory: float  # The machine's peak, above what it used with no cluster.
    failures: list[str]  # Those of the warm-up too.


def servers(count: int) -> list[CounterState]:
    return [CounterState(f"counter-{number}") for number in range(count)]


def by_popularity(everyone: list[CounterState]) -> Iterator[CounterState]:
    random, weights = Random(0), zipf_weights(len(everyone), EXPONENT)
    while True:
        yield from random.choices(everyone, cum_weights=weights, k=1000)


def measure(
    bench: Bench, callers: Callers, everyone: list[CounterState], warm_up: float, seconds: float, idle: float
) -> Run:
    """`idle` is the machine's memory with no cluster."""
    targets = by_popularity(everyone)
    failures = callers.send(targets, warm_up).failures
    with sampled(lambda: memory_outside(bench.s3.pid), SAMPLE_SECONDS) as memory:
        served = callers.send(targets, seconds)
    return Run(served, max(memory) - idle, failures + served.failures)


def baseline(bench: Bench, scale: Scale) -> Run:
    everyone, idle = servers(scale.servers), memory_outside(bench.s3.pid)
    with released.cluster(bench) as cluster:
        cluster.python(_CREATE, *(server.name for server in everyone))
        callers = Callers(cluster.addresses["router"], cluster.endpoint.token, CALLERS)
        return measure(bench, callers, everyone, scale.warm_up, scale.seconds, idle)


def report(bench: Bench, case: str, ours: Run, theirs: Run, target: float) -> None:
    def compare(name: str, unit: str, figures: list[float], at_least: float | None = None) -> None:
        bench.compare(f"{case}: {name}", unit, figures[0], figures[1], released.COMMIT, at_least=at_least)

    both = ours.served, theirs.served
    compare("requests", "/s", [each.rate for each in both], None if bench.quick else target)
    for share in (0.5, 0.95):
        compare(f"p{100 * share:.0f}", "ms", [1000 * percentile(each.latencies, share) for each in both])
    compare("machine CPU for a request", "ms", [1000 * s.cpu_seconds / len(s.latencies) for s in both])
    compare("machine memory", "MiB", [ours.memory / MIB, theirs.memory / MIB])
    for tier in TIERS:
        if hits := ours.served.tiers[tier]:
            bench.compare(f"{case}: found {tier}", "%", 100 * hits / len(ours.served.latencies))
    bench.compare(f"{case}: failed requests", "", len(ours.failures), at_most=0)
    bench.series["notes"] += [f"{case}, a failure: {failure}" for failure in ours.failures[:3]]


def run(bench: Bench) -> None:
    scale = QUICK if bench.quick else FULL
    theirs, everyone = baseline(bench, scale), servers(scale.servers)
    tiers = ", ".join(f"{count} {tier}" for tier, count in theirs.served.tiers.most_common())
    bench.series["notes"] = [f"{released.COMMIT} found {tiers}, and {len(theirs.failures)} requests failed."]
    home, store, each = bench.scratch / "traffic", bench.s3.url(), 0.0
    # One home serves all three cases, so every count is also checked across two restarts.
    for fitting, target in ((scale.servers, 15), (scale.servers // 2, 3), (scale.fewest, 1)):
        all_fit, idle = fitting == scale.servers, memory_outside(bench.s3.pid)
        # A quarter of a server to spare, since their sizes vary.
        memory = 0 if all_fit else int(each * (fitting / Settings.workers + 0.25))
        with bench.cluster(home=home, store=store, memory=memory) as (cluster, client):
            callers = Callers(cluster.addresses["router"], client.endpoint.token, CALLERS)
            if all_fit:
                client.create_template("counter", command=COUNTER, port=COUNTER_PORT, golden=True)
                for server in everyone:
                    client.create(server.name, template="counter")
            # Memory is full, and periodic saves are under way, before anything is measured.
            filling = callers.send(reversed(everyone[:fitting]))
            assert not filling.failures, filling.failures[:3]
            warm_up = max(scale.warm_up, scale.seconds - filling.seconds if all_fit else 0)
            with sampled(partial(residents_and_age, client), SAMPLE_SECONDS) as seen:
                ours = measure(bench, callers, everyone, warm_up, scale.seconds, idle)
            if all_fit:
                each = median(r.resident_memory for worker in client.workers() for r in worker.residents)
        case = "All fit" if all_fit else f"{fitting} fit"
        report(bench, case, ours, theirs, target)
        bench.compare(f"{case}: residents, on average", "", mean(residents for residents, _ in seen))
        bench.compare(f"{case}: the oldest unsaved work", "s", max(age for _, age in seen))
        if memory:
            bench.compare(f"{case}: `--memory` of each worker", "MiB", memory / MIB)


def residents_and_age(client: Client) -> tuple[int, float]:
    workers = client.workers()
    return sum(len(each.residents) for each in workers), max(each.oldest_unsaved for each in workers)
