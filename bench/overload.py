"""Requests for parked actors arrive at a fixed rate, up to twice what the cluster carries."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue

from bench.counters import Counter, counters
from bench.harness import Bench, percentile, timed
from bench.usage import sampled
from substrate import NoCapacity

ACTORS = 32
# The default, 4096, would take a quarter of an hour to fill on a small machine. Refusal is what is measured.
QUEUE_LIMIT = 4
CALLERS = 4
LOADS = (0.5, 1.0, 2.0)
RAMP_SECONDS = 3
PROBE_SECONDS = 0.1


@dataclass
class Step:
    seconds: float
    served: list[float] = field(default_factory=list)  # When, from the step's start.
    waits: list[float] = field(default_factory=list)  # How long each took.
    refusals: list[float] = field(default_factory=list)
    probes: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return sum(RAMP_SECONDS <= at < self.seconds for at in self.served) / (self.seconds - RAMP_SECONDS)


class Load:
    def __init__(self, running: Counter, parked: list[Counter]) -> None:
        self._running = running
        self._idle: SimpleQueue[Counter] = SimpleQueue()
        for counter in parked:
            self._idle.put(counter)

    def offer(self, seconds: float, rate: float | None) -> Step:
        """With no rate, as fast as a few callers can."""
        step, began = Step(seconds), time.monotonic()

        def request() -> None:
            counter, asked = self._idle.get_nowait(), time.monotonic()
            try:
                if counter.visit() not in ("running", "frozen"):
                    step.served.append(time.monotonic() - began)
                    step.waits.append(time.monotonic() - asked)
            except NoCapacity:
                step.refusals.append(time.monotonic() - asked)
            self._idle.put(counter)

        def keep_requesting() -> None:
            while time.monotonic() < began + seconds:
                request()

        self._running.visit()
        with (
            sampled(lambda: timed(self._running.visit), PROBE_SECONDS) as step.probes,
            ThreadPoolExecutor(ACTORS) as pool,
        ):
            calls = [] if rate else [pool.submit(keep_requesting) for _ in range(CALLERS)]
            for number in range(int(seconds * (rate or 0))):
                time.sleep(max(0, began + number / (rate or 1) - time.monotonic()))
                calls.append(pool.submit(request))
            for call in calls:
                call.result()
        return step


def run(bench: Bench) -> None:
    seconds = 8 if bench.quick else 25
    with bench.cluster(workers=2, slots=4, max_residents=4, queue_limit=QUEUE_LIMIT) as (_, client):
        running, *parked = counters(client, 1 + ACTORS)
        with ThreadPoolExecutor(CALLERS) as pool:
            list(pool.map(Counter.visit, parked))
        load = Load(running, parked)
        capacity = load.offer(seconds, None)
        steps = {share: load.offer(seconds, share * capacity.rate) for share in LOADS}

    twice, peak = steps[2.0], max(step.rate for step in (capacity, *steps.values()))
    name = "gvisor, twice the load"
    bench.compare(f"{name}: wakes served", "/s", twice.rate, peak, "the peak", at_least=0.9)
    bench.compare(f"{name}: requests refused", "", len(twice.refusals), at_least=1)
    if twice.refusals:
        refusing, serving = percentile(twice.refusals, 0.95), percentile(twice.waits, 0.5)
        bench.compare(
            f"{name}: time to refuse, p95", "ms", 1000 * refusing, 1000 * serving, "a wake's p50", at_most=0.1
        )
    for share in (0.5, 0.95):
        bench.compare(
            f"{name}: call to a running actor, p{100 * share:.0f}",
            "ms",
            1000 * percentile(twice.probes, share),
            1000 * percentile(capacity.probes, share),
            "at full load",
            at_most=1.2,
        )
    bench.series["throughput against load"] = {
        "offered": [share * capacity.rate for share in steps],
        "served": [step.rate for step in steps.values()],
    }
