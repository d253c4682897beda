"""A periodic save's pause as a caller sees it: us against a bare pause, checkpoint and resume."""

from __future__ import annotations

import time
from functools import partial
from statistics import median

from bench.baselines.runsc_only import PING, Job, measure
from bench.harness import Bench, timed
from bench.large_heap import ask, heap_program
from bench.sizes import CHURN_MIB, heap_server
from substrate.client.blocking import Actor

SIZES_MIB = (32, 256, 2048)
POLL_SECONDS = 0.05
SAVE_SECONDS = 600


def next_pause(actor: Actor) -> float:
    """Call the actor until one more save has been committed. Returns the longest that a call took."""
    generation, longest, deadline = actor.info().generation, 0.0, time.monotonic() + SAVE_SECONDS
    while actor.info().generation == generation:
        assert time.monotonic() < deadline, "no periodic save came"
        until = time.monotonic() + POLL_SECONDS
        while time.monotonic() < until:
            longest = max(longest, timed(partial(ask, actor, PING)))
    return longest


def ours(bench: Bench, size: int, saves: int) -> list[float]:
    # Long enough that the first save comes after the heap is full, and each ends before the next is due.
    interval = 12 + size / 25
    with bench.cluster(workers=1, checkpoint_every=interval) as (_, client):
        too_late = time.monotonic() + 0.75 * interval  # A save begins a little before it is due.
        actor = heap_server(client, size)
        secret = ask(actor, PING)["secret"]
        pauses: list[float] = []
        for _ in range(saves):
            ask(actor, "/moving")
            assert pauses or time.monotonic() < too_late, "the first save may have begun unobserved"
            pauses.append(next_pause(actor))
        actor.suspend()
        assert ask(actor, "/verify") == {"secret": secret, "count": saves, "intact": True}
    return pauses


def run(bench: Bench) -> None:
    saves = 2 if bench.quick else 3
    for size in SIZES_MIB[:1] if bench.quick else SIZES_MIB:
        folder, program = str(bench.scratch / f"bare-{size}"), heap_program(size, CHURN_MIB)
        bare = measure(Job(folder, program, saves, work="/moving", pause=1, runs_on=True)).pauses
        pauses = ours(bench, size, saves)
        for name, part in (("the first", slice(1)), ("a later", slice(1, None))):
            label = f"gvisor, {size} MiB: the pause of {name} periodic save"
            bench.compare(
                label, "ms", median(pauses[part]) * 1000, median(bare[part]) * 1000, "bare", at_most=1.3
            )
