"""256 MiB of random heap with 16 MiB rewritten in each cycle: us against whole-image snapshots."""

from __future__ import annotations

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

from bench.baselines.runsc_only import PING, Job, measure
from bench.harness import Bench, timed
from bench.uploads import bytes_received
from substrate.client.blocking import Actor
from substrate.provision.cache import remove_tree

PAUSE = 0.25
COLLECTION_SECONDS = 12  # Long enough for the repacking that the cycles caused to be counted.


class Cycles(NamedTuple):
    seconds: float  # Suspend plus resume, p50.
    uploaded: float
    cold_wake: float


def heap_program(heap_mib: int, churn_mib: int) -> str:
    return (
        f"HEAP_MIB, CHURN_MIB = {heap_mib}, {churn_mib}\n"
        + Path(__file__).with_name("heap_server.py").read_text()
    )


def ask(actor: Actor, path: str, tier: str = "") -> dict[str, Any]:
    reply = actor.request("POST", path, content=b"01234567")
    assert reply.status_code == 200 and tier in ("", reply.headers["ate-tier"]), (reply, reply.headers)
    return dict(reply.json())


def empty_cache(home: Path) -> None:
    """Remove the cache's items, each in one step, since a worker may be removing it too."""
    for item in (home / "cache").glob("*/items/*"):
        with suppress(FileNotFoundError):
            remove_tree(item.rename(home / "removed-item"))


def cycle(bench: Bench, program: str, work: str) -> Cycles:
    cycles, seconds, cold_wakes = bench.rounds(50), [], []
    with bench.cluster(workers=2, slots=4) as (cluster, client):
        actor = client.create(command=["python3", "-c", program], port=8080)
        secret = ask(actor, PING)["secret"]
        actor.suspend()
        before = bytes_received(bench)
        for _ in range(cycles):
            time.sleep(PAUSE)
            wake = timed(partial(ask, actor, PING, "cached"))
            ask(actor, work)
            seconds.append(wake + timed(actor.suspend))
        time.sleep(0 if bench.quick else COLLECTION_SECONDS)
        uploaded = (bytes_received(bench) - before) / cycles
        for _ in range(5):
            empty_cache(cluster.home)
            time.sleep(PAUSE)
            cold_wakes.append(timed(partial(ask, actor, PING, "stored")))
            assert ask(actor, "/verify") == {"secret": secret, "count": cycles, "intact": True}
            actor.suspend()
    return Cycles(median(seconds), uploaded, median(cold_wakes))


def run(bench: Bench) -> None:
    program = heap_program(256, 16)
    whole = measure(
        Job(str(bench.scratch / "whole"), program, bench.rounds(10), bench.s3.url(), "/moving", PAUSE)
    )
    whole_cycle, whole_wake = (
        median(map(sum, zip(whole.suspends, whole.wakes, strict=True))),
        median(whole.wakes),
    )
    for writes in ("moving", "scattered"):
        ours, targets = (
            cycle(bench, program, f"/{writes}"),
            (1 / 12, 1 / 3, 1.2) if writes == "moving" else (None,) * 3,
        )
        label, mib = f"gvisor, 256 MiB, {writes} writes", 1 << 20
        bench.compare(
            f"{label}: bytes uploaded per suspend",
            "MiB",
            ours.uploaded / mib,
            mean(whole.uploads) / mib,
            "whole-image",
            at_most=targets[0],
        )
        bench.compare(
            f"{label}, cached: suspend plus resume, p50",
            "ms",
            ours.seconds * 1000,
            whole_cycle * 1000,
            "whole-image",
            at_most=targets[1],
        )
        bench.compare(
            f"{label}, stored: resume, p50",
            "ms",
            ours.cold_wake * 1000,
            whole_wake * 1000,
            "whole-image",
            at_most=targets[2],
        )
