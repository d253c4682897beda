"""The cost of an actor's size, up to 2 GiB of random heap."""

from __future__ import annotations

import time
from collections import defaultdict
from functools import partial
from statistics import median

from bench.harness import Bench, timed
from bench.large_heap import PAUSE, ask, empty_cache, heap_program
from bench.usage import MIB, own_memory, sampled
from substrate.client.blocking import Actor, Client
from substrate.provision.programs import runsc
from substrate.worker.sandbox.gvisor.control_socket import CURRENT_VERSION

SIZES_MIB = (256, 1024, 2048)
WAKE_SIZES_MIB = (64, 1024)
CHURN_MIB = 16
CYCLES = 3
BOOT_SECONDS = 500


def heap_server(client: Client, size: int) -> Actor:
    command = ["python3", "-c", heap_program(size, CHURN_MIB)]
    return client.create(command=command, port=8080, memory=(size + 256) * MIB, start_timeout=BOOT_SECONDS)


def cached_wake(client: Client, size: int, rounds: int) -> float:
    with heap_server(client, size) as actor:
        secret, wakes = ask(actor, "/ping")["secret"], []
        for _ in range(rounds):
            actor.suspend()
            time.sleep(4 * PAUSE)  # For the image before to be deleted.
            wakes.append(timed(partial(ask, actor, "/ping", "cached")))
        assert ask(actor, "/verify") == {"secret": secret, "count": 0, "intact": True}
    return median(wakes)


def run(bench: Bench) -> None:
    sizes = (16, 32) if bench.quick else SIZES_MIB
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    with bench.cluster(workers=1, slots=1) as (cluster, client):
        (worker,) = client.workers()
        with sampled(partial(own_memory, worker.pid), 0.02) as memory:
            for size in sizes:
                with heap_server(client, size) as actor:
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
        if runsc().version >= CURRENT_VERSION:  # Earlier ones load every page before the actor runs.
            small, large = (64, 128) if bench.quick else WAKE_SIZES_MIB
            short, long = (cached_wake(client, size, bench.rounds(7)) * 1000 for size in (small, large))
            label = f"gvisor, {large} MiB, cached: request to first reply, p50"
            bench.compare(label, "ms", long, short, f"{small} MiB", at_most=2)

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
