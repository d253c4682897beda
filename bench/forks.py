"""What a fork costs: many children against one, and a child of a large parent against an empty sandbox."""

from __future__ import annotations

import time
from functools import partial
from statistics import median

from bench.harness import Bench, timed
from bench.uploads import bytes_received
from substrate.client.blocking import Actor, Client

PAUSE = 0.3
FILE_BYTES = 100_000
INSTALL = """
import os, sys
for number in range(int(sys.argv[1])):
    os.makedirs(folder := f"/testbed/package-{number // 50}", exist_ok=True)
    with open(f"{folder}/module-{number}", "wb") as file:
        file.write(os.urandom(int(sys.argv[2])))
"""


def fork_cost(bench: Bench, client: Client, parent: Actor, count: int) -> tuple[float, float]:
    """The seconds that a fork of a running parent takes, and the bytes that it stores."""
    parent.exec(["touch", "changed"])
    time.sleep(PAUSE)
    before = bytes_received(bench)
    seconds = timed(partial(parent.fork, count, labels={"child": "yes"}))
    stored = bytes_received(bench) - before
    assert client.delete_actors({"child": "yes"}) == count
    return seconds, stored


def wake(actor: Actor) -> float:
    time.sleep(PAUSE)
    return timed(actor.resume)


def run(bench: Bench) -> None:
    with bench.cluster(workers=2, slots=4) as (_, client):
        parent = client.create()
        fork_cost(bench, client, parent, 1)
        costs = [
            [fork_cost(bench, client, parent, count) for count in (1, 1000)] for _ in range(bench.rounds(9))
        ]
        (one, one_bytes), (many, many_bytes) = (
            [median(column) for column in zip(*side, strict=True)] for side in zip(*costs, strict=True)
        )
        bench.compare(
            "gvisor, running parent: fork 1,000 children, p50",
            "ms",
            many * 1000,
            one * 1000,
            "one child",
            at_most=5,
        )
        bench.compare(
            "gvisor, running parent: bytes stored by 1,000 children",
            "KiB",
            many_bytes / 1024,
            one_bytes / 1024,
            "one child",
        )
        parent.delete()

        large, empty = client.create(persist=["/testbed"]), client.create()
        files = bench.rounds(5000)
        assert large.exec(["python3", "-c", INSTALL, str(files), str(FILE_BYTES)]).exit_code == 0
        large.suspend()
        empty.resume()
        child_wakes, empty_wakes = [], []
        for child in large.fork(bench.rounds(20)):
            empty.suspend()
            empty_wakes.append(wake(empty))
            child_wakes.append(wake(child))
            assert (
                child.exec(["test", "-s", f"/testbed/package-0/module-{min(files, 50) - 1}"]).exit_code == 0
            )
            child.delete()
    label = f"gvisor, cached: wake of a child with {files * FILE_BYTES // 10**6} MB kept"
    bench.compare(
        f"{label}, p50",
        "ms",
        median(child_wakes) * 1000,
        median(empty_wakes) * 1000,
        "an empty sandbox",
        at_most=1.5,
    )
    bench.compare(f"{label}, the first one", "ms", child_wakes[0] * 1000)
