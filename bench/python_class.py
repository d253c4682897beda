"""The `python` class against plain Ray actors: whole cycles, and calls to a running actor.

A cycle wakes an actor, replaces its 64 KiB of state with random bytes in one call, and stores that in S3.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any

import ray
import uvloop

from bench.harness import Bench, machine_cpu_seconds, timed
from substrate import aio
from substrate.client.endpoint import Endpoint
from substrate.cluster.ray_runtime import RayRuntime

STATE_BYTES = 64 << 10
WORKERS, SLOTS = 2, 16
ACTORS = WORKERS * SLOTS
RAY_AT_ONCE = 2
CALL_BATCHES = 10


class Blob:
    def __init__(self) -> None:
        self.calls, self.data = 0, os.urandom(STATE_BYTES)

    def change(self) -> int:
        self.calls, self.data = self.calls + 1, os.urandom(STATE_BYTES)
        return self.calls


class BlobInRay(Blob):
    """What a Ray user writes to keep an actor's state in S3."""

    def __init__(self, environ: dict[str, str], bucket: str, key: str) -> None:
        import boto3

        os.environ.update(environ)
        self.s3, self.bucket, self.key = boto3.client("s3"), bucket, key
        self.calls, self.data = pickle.loads(self.s3.get_object(Bucket=bucket, Key=key)["Body"].read())

    def save(self) -> None:
        self.s3.put_object(Bucket=self.bucket, Key=self.key, Body=pickle.dumps((self.calls, self.data)))


@dataclass(frozen=True)
class Pace:
    per_second: float
    cpu_ms: float  # Of the whole machine, for each cycle.


class Meter:
    def __init__(self) -> None:
        self._began, self._cpu = time.perf_counter(), machine_cpu_seconds()

    def pace(self, cycles: int) -> Pace:
        cpu = machine_cpu_seconds() - self._cpu
        return Pace(cycles / (time.perf_counter() - self._began), 1000 * cpu / cycles)


async def our_cycles(endpoint: Endpoint, rounds: int) -> Pace:
    async def cycle(actor: aio.Actor, counts: range) -> None:
        for count in counts:
            assert await actor.call.change() == count
            stored = await actor.suspend()
            assert (stored.state, stored.generation) == ("Suspended", count + 1), stored
            assert stored.uploaded_bytes >= STATE_BYTES

    async with aio.connect(endpoint.server, token=endpoint.token) as client:
        actors = await asyncio.gather(*(client.spawn(Blob) for _ in range(ACTORS)))
        await asyncio.gather(*(cycle(actor, range(1, 3)) for actor in actors))
        meter = Meter()
        await asyncio.gather(*(cycle(actor, range(3, 3 + rounds)) for actor in actors))
        return meter.pace(ACTORS * rounds)


def ray_cycles(bench: Bench, remote: Any, rounds: int) -> Pace:
    def cycle(key: str, counts: range) -> None:
        for count in counts:
            actor = remote.remote(bench.s3.environ, bench.s3.bucket, key)
            assert ray.get(actor.change.remote()) == count
            ray.get(actor.save.remote())
            ray.kill(actor)

    keys = [seed_state(bench) for _ in range(RAY_AT_ONCE)]
    with ThreadPoolExecutor(RAY_AT_ONCE) as threads:
        list(threads.map(lambda key: cycle(key, range(1, 3)), keys))
        meter = Meter()
        list(threads.map(lambda key: cycle(key, range(3, 3 + rounds)), keys))
        return meter.pace(RAY_AT_ONCE * rounds)


def seed_state(bench: Bench) -> str:
    key = f"ray/{os.urandom(6).hex()}"
    bench.s3.client().put_object(Bucket=bench.s3.bucket, Key=key, Body=pickle.dumps((0, Blob().data)))
    return key


def call_times(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """The median of each, in ms. They take turns, so that drift in the machine's speed cancels."""
    samples: list[list[float]] = [[] for _ in calls]
    for batch in range(CALL_BATCHES + 1):
        for call, taken in zip(calls, samples, strict=True):
            times = [timed(call) for _ in range(rounds)]
            taken += times if batch else []
    return [1000 * median(taken) for taken in samples]


def run(bench: Bench) -> None:
    with bench.cluster(workers=WORKERS, slots=SLOTS) as (_, client):
        cached = uvloop.run(our_cycles(client.endpoint, bench.rounds(150)))
    # A cache that holds nothing, so that every wake reads from S3 as the baseline's does.
    with bench.cluster(workers=WORKERS, slots=SLOTS, cache_size=1) as (_, client):
        stored = uvloop.run(our_cycles(client.endpoint, bench.rounds(50)))

    runtime = RayRuntime(bench.scratch / "ray")
    runtime.start()
    try:
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # type: ignore[no-untyped-call]
        remote: Any = ray.remote(BlobInRay)
        baseline = ray_cycles(bench, remote, bench.rounds(20))
        with bench.cluster(workers=WORKERS, slots=SLOTS) as (_, client):
            ours = client.spawn(Blob)
            theirs = remote.remote(bench.s3.environ, bench.s3.bucket, seed_state(bench))
            calls = [ours.call.change, lambda: ray.get(theirs.change.remote())]
            our_call, their_call = call_times(calls, bench.rounds(200))
    finally:
        runtime.stop()

    plain = "plain Ray actors"
    bench.compare("python, cached: cycles", "/s", cached.per_second, baseline.per_second, plain, at_least=100)
    bench.compare("python, stored: cycles", "/s", stored.per_second, baseline.per_second, plain)
    bench.compare(
        "python, cached: the machine's CPU for a cycle", "ms", cached.cpu_ms, baseline.cpu_ms, plain
    )
    bench.compare("python, running: a call, p50", "ms", our_call, their_call, plain, at_most=1.5)
