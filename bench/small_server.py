"""A small Python HTTP server: us against bare runsc and against whole-image snapshots."""

from __future__ import annotations

import time
from functools import partial
from statistics import mean, median

from ax_api.demo.job import COUNTER, COUNTER_PORT
from bench.baselines.runsc_only import Job, measure
from bench.harness import Bench, machine_cpu_seconds, timed
from bench.uploads import bytes_received
from substrate.client.blocking import Actor

FROZEN_AFTER = 1.4
# Between a suspend and the next wake, for us and the baselines alike: a wake has the machine to itself.
PAUSE = 0.25


def visit(actor: Actor, tier: str) -> None:
    reply = actor.request("POST", "/ping", content=b"01234567")
    assert (reply.status_code, reply.headers["ate-tier"]) == (200, tier), (reply, reply.headers)


def run(bench: Bench) -> None:
    cycles = bench.rounds(60)
    # Half before us and half after, so that drift in the machine's speed cancels.
    bare = [measure(Job(str(bench.scratch / "bare-1"), COUNTER[-1], cycles // 2, pause=PAUSE))]
    with bench.cluster(workers=2, slots=4) as (_, client):
        actor = client.create(command=COUNTER, port=COUNTER_PORT)
        visit(actor, "new")
        actor.suspend()
        visit(actor, "cached")
        time.sleep(PAUSE)
        wakes, suspends = [], []
        cpu_before, bytes_before = machine_cpu_seconds(), bytes_received(bench)
        for _ in range(cycles):
            suspends.append(timed(actor.suspend))
            time.sleep(PAUSE)
            wakes.append(timed(partial(visit, actor, "cached")))
        time.sleep(PAUSE)
        cpu = (machine_cpu_seconds() - cpu_before) / cycles
        uploaded = (bytes_received(bench) - bytes_before) / cycles
        thaws = []
        for _ in range(bench.rounds(30)):
            time.sleep(FROZEN_AFTER)
            thaws.append(timed(partial(visit, actor, "frozen")))
        warm = [timed(partial(visit, actor, "running")) for _ in range(bench.rounds(100))]
    bare.append(measure(Job(str(bench.scratch / "bare-2"), COUNTER[-1], cycles // 2, pause=PAUSE)))
    whole = measure(Job(str(bench.scratch / "whole"), COUNTER[-1], cycles // 2, bench.s3.url(), pause=PAUSE))

    bare_wakes = bare[0].wakes + bare[1].wakes
    bare_cpu = sum(half.cpu_seconds for half in bare) / len(bare_wakes)
    wake = median(wakes) * 1000
    bench.compare(
        "gvisor, cached: request to first reply, p50",
        "ms",
        wake,
        median(bare_wakes) * 1000,
        "bare",
        at_most=1.3,
    )
    bench.compare(
        "gvisor, cached: machine CPU per suspend and resume",
        "ms",
        cpu * 1000,
        bare_cpu * 1000,
        "bare",
        at_most=1.3,
    )
    bench.compare(
        "gvisor: bytes uploaded per suspend",
        "KiB",
        uploaded / 1024,
        mean(whole.uploads) / 1024,
        "whole-image",
        at_most=1 / 10,
    )
    bench.compare(
        "gvisor, frozen: request to first reply, p50",
        "ms",
        median(thaws) * 1000,
        wake,
        "a cached wake",
        at_most=1 / 10,
    )
    bench.compare(
        "gvisor: suspend, p50", "ms", median(suspends) * 1000, median(whole.suspends) * 1000, "whole-image"
    )
    bench.compare("gvisor, running: request to reply, p50", "ms", median(warm) * 1000)
    bench.series["latency by tier"] = {
        "running": warm,
        "frozen": thaws,
        "cached": wakes,
        "bare": bare_wakes,
        "whole-image": whole.wakes,
    }
