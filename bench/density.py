"""Machine memory for 1,000 small servers that have all run, against keeping them resident."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.baselines import resident
from bench.counters import Counter, counters
from bench.harness import Bench
from bench.usage import MIB, memory_outside, sampled

CALLERS = 4
STEPS = 10


def run(bench: Bench) -> None:
    actors, residents = (20, 3) if bench.quick else (1000, 50)
    outside_the_store = partial(memory_outside, bench.s3.pid)
    before, peaks, step = outside_the_store(), [], actors // STEPS
    with (
        bench.cluster(workers=2, slots=4, max_residents=4) as (_, client),
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        everyone = counters(client, actors)
        for first in range(0, actors, step):
            with sampled(outside_the_store, 0.5) as used:
                list(pool.map(Counter.visit, everyone[first : first + step]))
            peaks.append((max(used) - before) / MIB)
        list(pool.map(Counter.visit, everyone[::step]))  # The parked ones are still whole.
    time.sleep(resident.SETTLE_SECONDS)
    each = resident.bytes_each(bench.scratch / "resident", residents) / MIB
    assert each > 0 and min(peaks) > 0, "other programs freed memory meanwhile: use a quiet machine"

    bench.compare(
        f"gvisor: peak machine memory for {actors:,} actors, 8 resident, with Ray and Redis",
        "MiB",
        max(peaks),
        each * actors,
        f"all resident ({residents} measured)",
        at_most=1 / 15,
    )
    counts = list(range(step, actors + 1, step))
    bench.series["density"] = {"actors": counts, "ours": peaks, "resident": [each * n for n in counts]}
