"""The cost of an actor's size, up to 2 GiB of random heap."""

from __future__ import annotations

import time
from collections import defaultdict
from functools import partial
from statistics import median

from bench.harness import Bench, timed
from bench.large_heap import PAUSE, ask, empty_cache, heap_program
from bench.usage import MIB, own_memory, sampled

SIZES_MIB = (256, 1024, 2048)
CHURN_MIB = 16
CYCLES = 3
BOOT_SECONDS = 500


def run(bench: Bench) -> None:
    sizes = (16, 32) if bench.quick else SIZES_MIB
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    with bench.cluster(workers=1, slots=1) as (cluster, client):
        (worker,) = client.workers()
        with sampled(partial(own_memory, worker.pid), 0.02) as memory:
            for size in sizes:
                command = ["python3", "-c", heap_program(size, CHURN_MIB)]
                limit = (size + 256) * MIB
                with client.create(
                    command=command, port=8080, memory=limit, start_timeout=BOOT_SECONDS
                ) as actor:
                    secret = ask(actor, "/ping")["secret"]
                    seconds["first suspend"].append(timed(actor.suspend))
                    wakes, suspends = [], []
                    for _ in range(CYCLES):
                        time.sleep(PAUSE)
                        wakes.append(timed(partial(ask, actor, "/ping", "cached")))
                        ask(actor, "/moving")
                        suspends.append(timed(actor.suspend))
                    seconds["later suspend"].append(median(suspends))
                    seconds["cached wake"].append(median(wakes))
                    empty_cache(cluster.home)
                    seconds["stored wake"].append(timed(partial(ask, actor, "/ping", "stored")))
                    assert ask(actor, "/verify") == {"secret": secret, "count": CYCLES, "intact": True}

    for step, times in seconds.items():
        bench.compare(
            f"gvisor, {sizes[-1]} MiB: {step}",
            "s",
            times[-1],
            times[0] * sizes[-1] / sizes[0],
            f"{sizes[0]} MiB, scaled",
            at_most=1,
        )
    bench.compare(f"gvisor, {sizes[-1]} MiB: the worker's own memory", "MiB", max(memory) / MIB, at_most=512)
    bench.series["cost against size"] = {"MiB": sizes, "seconds": seconds}
