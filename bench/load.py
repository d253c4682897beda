"""Sustained cycles under locust, and wakes at half that load: us against two bare runsc loops at once."""

from __future__ import annotations

from statistics import mean
from typing import NamedTuple

from ax_api.demo.job import COUNTER
from bench.baselines import runsc_only
from bench.harness import Bench, percentile
from bench.locust import runner
from substrate.client.endpoint import Endpoint

LOOPS = 2
# Our suspends also wait for the store and Redis, so it takes more callers to keep the cores busy.
PEAK_USERS = 4
# As a share of the period. Without it, the offset between two callers never changes and decides the result.
JITTER = 0.4


class Run(NamedTuple):
    rate: float
    wakes: list[float]  # Milliseconds.


def bare(bench: Bench, name: str, cycles: int, pause: float = 0, jitter: float = 0) -> Run:
    jobs = [
        runsc_only.Job(str(bench.scratch / f"{name}-{n}"), COUNTER[-1], cycles, pause=pause, jitter=jitter)
        for n in range(LOOPS)
    ]
    loops = [runsc_only.result(process) for process in [runsc_only.start(job) for job in jobs]]
    return Run(
        sum(cycles / loop.seconds for loop in loops), [1000 * wake for loop in loops for wake in loop.wakes]
    )


def ours(
    bench: Bench, endpoint: Endpoint, users: int, seconds: float, period: float = 0, jitter: float = 0
) -> Run:
    options = ("--actors-per-user", 1, "--suspend-after-reply", "--period", period, "--jitter", jitter)
    samples = runner.run(endpoint, bench.scratch, users, seconds, *options, "WakeByRequest")
    # From when the last user has been round once, to when locust stops them.
    began = sorted(sample.time for sample in samples if sample.operation == "suspend")[users]
    wakes = [each for each in samples if each.operation == "request" and each.time > began]
    assert {wake.tier for wake in wakes} == {"cached"}, "a wake was not from the cache"
    steady = wakes[: len(wakes) - len(wakes) % users]
    seconds_a_round = mean(each.time for each in steady[-users:]) - mean(each.time for each in steady[:users])
    return Run((len(steady) - users) / seconds_a_round, [wake.milliseconds for wake in wakes])


def run(bench: Bench) -> None:
    cycles = bench.rounds(20)
    with bench.cluster(workers=2, slots=4) as (_, client):
        # Half of the baseline before us and half after, so that drift in the machine's speed cancels.
        before = bare(bench, "before", cycles)
        peak = ours(bench, client.endpoint, PEAK_USERS, 25)
        bare_peak = mean([before.rate, bare(bench, "after", cycles).rate])

        # The pause is only an estimate, so we are given the rate that the baseline really ran at.
        period = LOOPS / (peak.rate / 2)
        pause, jitter = max(period - LOOPS / bare_peak, 0), JITTER * period
        bare_half = bare(bench, "half", bench.rounds(40), pause, jitter)
        half = ours(bench, client.endpoint, LOOPS, 15 if bench.quick else 55, LOOPS / bare_half.rate, jitter)

    name = "gvisor, cached"
    bench.compare(f"{name}: sustained cycles under locust", "/s", peak.rate, bare_peak, "bare", at_least=0.75)
    bench.compare(f"{name}: the load that counts as half", "/s", half.rate, bare_half.rate, "bare")
    for share, target in ((0.5, None), (0.95, 1.3)):
        bench.compare(
            f"{name}: wake at half load, p{100 * share:.0f}",
            "ms",
            percentile(half.wakes, share),
            percentile(bare_half.wakes, share),
            "bare",
            at_most=target,
        )
