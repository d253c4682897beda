"""Activations a second through the real server and Redis, on simulated workers, against release 0.1.0.

Every slot is full, and callers ask only for parked actors, so an activation is a wake and an eviction. The
callers, the workers, the proxy and Redis share the machine with the leader. So the target is judged by
activations for each second of the leader's CPU, which is its rate on a core of its own.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import grpc
import psutil
import uvloop
from redis.asyncio import Redis

from bench import released
from bench.harness import Bench
from bench.released import RunningCluster
from bench.simulated_workers import ACTOR_BYTES, NEEDS, WITHOUT_RAY, SimulatedWorkers
from bench.usage import family, total
from scheduler import ActivationId, Actor, RedisRecords, State
from scheduler.records.protocol import Change
from substrate.cluster.home import read_key
from substrate.cluster.redis_server import RedisServer
from substrate.control.maintenance.collecting import QUICK_SECONDS
from substrate.proto import control_pb2 as pb
from substrate.proto.control_pb2_grpc import ControlStub
from substrate.storage.backend import connect_redis

TARGET = 6


class Size(NamedTuple):
    workers: int
    slots_each: int
    callers: tuple[int, ...]

    @property
    def slots(self) -> int:
        return self.workers * self.slots_each


OURS = Size(64, 64, (64, 256))
THEIRS = (Size(4, 16, (16, 64)), Size(16, 32, (64, 256)), OURS)
QUICK = Size(4, 16, (16,))
PARKED = 8192  # More than the leader keeps in memory, so it reads each record as it would among millions.
POINT_SECONDS = QUICK_SECONDS  # So that each has one collection of the snapshots that were replaced.
WARM_UP_SECONDS = 5  # Or less, once every resident has been replaced.
_BATCH = 512

Ask = Callable[[str], Awaitable[None]]  # Wakes the actor of this name.
Interface = Callable[[RunningCluster], AbstractAsyncContextManager[Callable[[], Awaitable[Ask]]]]


@dataclass(frozen=True)
class Point:
    slots: int
    callers: int
    activations: int
    seconds: float
    leader_cpu: float
    proxy_cpu: float
    redis_cpu: float

    def on_one_core(self) -> float:
        return self.activations / self.leader_cpu

    def by_the_clock(self) -> float:
        return self.activations / self.seconds

    def __str__(self) -> str:
        return f"{self.slots:,} slots and {self.callers} callers"


@asynccontextmanager
async def by_resume(cluster: RunningCluster) -> AsyncIterator[Callable[[], Awaitable[Ask]]]:
    metadata = cluster.endpoint.metadata
    async with grpc.aio.insecure_channel(cluster.addresses["api"].rpartition("/")[2]) as channel:
        control: Any = ControlStub(channel)

        async def ask(name: str) -> None:
            await control.ResumeActor(pb.ResumeRequest(actor=pb.Ref(name=name)), metadata=metadata)

        async def new_caller() -> Ask:
            return ask

        yield new_caller


@asynccontextmanager
async def by_request(cluster: RunningCluster) -> AsyncIterator[Callable[[], Awaitable[Ask]]]:
    """An HTTP library would take more of the machine than the leader does."""
    host, _, port = cluster.addresses["router"].rpartition(":")
    head = f"GET / HTTP/1.1\r\nhost: actor\r\nate-token: {cluster.endpoint.token}\r\nate-target-actor: "
    async with AsyncExitStack() as cleanup:

        async def new_caller() -> Ask:
            reader, writer = await asyncio.open_connection(host, port)
            cleanup.callback(writer.close)

            async def ask(name: str) -> None:
                writer.write(f"{head}{name}\r\n\r\n".encode())
                if not (reply := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"the request failed: {reply + await reader.read(1000)!r}")
                await reader.readexactly(len(b"ok"))

            return ask

        yield new_caller


# In this order, since a proxy that has read an actor's record is told of its every change.
INTERFACES: dict[str, Interface] = {"`resume`": by_resume, "a request": by_request}


async def fill(redis: Redis, workers: SimulatedWorkers, size: Size, parked: int) -> None:
    """Leave full workers and parked actors for the server to take over, which is quicker than making them."""
    spec = pb.ActorSpec(sandbox_class="gvisor", command=["server"], port=8080).SerializeToString()
    actors: list[Actor] = []

    def add(**fields: Any) -> Actor:
        id, snapshot = secrets.token_hex(8), secrets.token_hex(8)
        fields |= {"snapshot": snapshot, "ram_needs": NEEDS, "measured_memory": ACTOR_BYTES, "epoch": 1}
        actors.append(Actor(id, "default", f"a{len(actors)}", spec, ACTOR_BYTES, 0.0, "gvisor", **fields))
        return actors[-1]

    for name in (f"worker-{number}" for number in range(size.workers)):
        residents = [add(state=State.RUNNING, worker=name, node=name) for _ in range(size.slots_each)]
        await workers.add(name, size.slots_each, {ActivationId(name, a.id, 1): a.name for a in residents})
    workers.parked += (add(node=f"worker-{number % size.workers}").name for number in range(parked))
    records = RedisRecords(redis)
    term = await records.acquire("filler", "", 60)
    assert term
    for first in range(0, len(actors), _BATCH):
        changes = [Change([(None, actor)], minted=actor.snapshot) for actor in actors[first : first + _BATCH]]
        await records.write(term, first + 1, changes)
    await records.resign(term)


@contextmanager
def our_cluster(bench: Bench, **settings: Any) -> Iterator[RunningCluster]:
    site = Path(mkdtemp(dir=bench.scratch))
    (site / "sitecustomize.py").write_text(WITHOUT_RAY)
    with released.launched(bench, os.environ | {"PYTHONPATH": str(site)}, settings) as cluster:
        yield cluster


@dataclass
class Rig:
    cluster: RunningCluster
    workers: SimulatedWorkers
    size: Size
    redis_pid: int

    def _readings(self) -> tuple[float, ...]:
        leader, *children = family(self.cluster.pid)
        groups = [leader], children, [psutil.Process(self.redis_pid)]
        cpu = (total(group, lambda each: sum(each.cpu_times()[:2])) for group in groups)
        return min(self.workers.starts, self.workers.evictions), time.monotonic(), *cpu

    async def measure(self, interface: Interface, callers: int, seconds: float, most: float = 1e9) -> Point:
        """Ask for `seconds`, or for at `most` so many activations, and wait for the last answers."""
        workers = self.workers
        deadline, last = time.monotonic() + seconds, workers.starts + most

        async def keep_asking(ask: Ask) -> int:
            asked = 0
            while time.monotonic() < deadline and workers.starts < last:
                await ask(workers.parked.popleft())
                asked += 1
            return asked

        async with interface(self.cluster) as new_caller:
            asks = [await new_caller() for _ in range(callers)]
            before = self._readings()
            asked = sum(await asyncio.gather(*map(keep_asking, asks)))
            cycles, *used = (end - start for start, end in zip(before, self._readings(), strict=True))
        if cycles < asked - callers:
            raise RuntimeError(f"{asked} calls caused only {cycles} wakes with an eviction")
        return Point(self.size.slots, callers, asked, *used)


@asynccontextmanager
async def rig(bench: Bench, size: Size, *, is_ours: bool) -> AsyncIterator[Rig]:
    folder = Path(mkdtemp(dir=bench.scratch))
    (key_file := folder / "key").write_text(secrets.token_hex(32))
    async with AsyncExitStack() as cleanup:
        (server := RedisServer(folder / "redis")).start()
        cleanup.callback(server.stop)
        redis = await cleanup.enter_async_context(await connect_redis(server.url))
        workers = SimulatedWorkers(redis, read_key(key_file))
        cleanup.push_async_callback(workers.background.cancel)
        await fill(redis, workers, size, bench.rounds(PARKED))
        settings: dict[str, Any] = {"redis": server.url, "key_file": str(key_file), "workers": size.workers}
        starting = (
            our_cluster(bench, **settings)
            if is_ours
            else released.cluster(bench, in_place_of_ray=WITHOUT_RAY, **settings)
        )
        cluster = await asyncio.to_thread(starting.__enter__)  # Meanwhile the workers must answer.
        cleanup.push_async_callback(asyncio.to_thread, starting.__exit__, None, None, None)
        cleanup.callback(_kill, cluster.pid)  # A shutdown would save every resident.
        yield Rig(cluster, workers, size, server.pid)


def _kill(pid: int) -> None:
    (server := psutil.Process(pid)).kill()
    while server.status() != psutil.STATUS_ZOMBIE or server.num_threads() > 1:
        time.sleep(0.01)


async def points(bench: Bench, sizes: tuple[Size, ...], *, is_ours: bool) -> dict[str, list[Point]]:
    found: dict[str, list[Point]] = {name: [] for name in INTERFACES}
    seconds = 1 if bench.quick else POINT_SECONDS
    for size in sizes:
        async with rig(bench, size, is_ours=is_ours) as ready:
            for name, interface in INTERFACES.items():
                await ready.measure(interface, size.callers[-1], WARM_UP_SECONDS, size.slots)
                for callers in size.callers:
                    found[name].append(point := await ready.measure(interface, callers, seconds))
                    rates = f"{point.on_one_core():.0f} on one core, {point.by_the_clock():.0f} by the clock"
                    print(
                        f"    {'ours' if is_ours else released.COMMIT}, {name}, {point}: {rates}", flush=True
                    )
    return found


def run(bench: Bench) -> None:
    async def both() -> tuple[dict[str, list[Point]], ...]:
        ours = await points(bench, (QUICK if bench.quick else OURS,), is_ours=True)
        return ours, await points(bench, (QUICK,) if bench.quick else THEIRS, is_ours=False)

    ours, theirs = uvloop.run(both())
    for name in INTERFACES:
        _compare(bench, f"Activations by {name}", ours[name], theirs[name])


def _compare(bench: Bench, title: str, ours: list[Point], theirs: list[Point]) -> None:
    alike = [point for point in theirs if point.slots == ours[0].slots]
    for clock, rate, rivals, target in (
        ("of the leader's CPU", Point.on_one_core, theirs, TARGET),
        ("of the leader's CPU, at one size", Point.on_one_core, alike, None),
        ("by the clock", Point.by_the_clock, theirs, None),
    ):
        own, other = max(ours, key=rate), max(rivals, key=rate)
        figure, baseline = f"{title}, {own}", f"{released.COMMIT} at its best, {other}"
        bench.compare(figure, f"a second {clock}", rate(own), rate(other), baseline, at_least=target)
    best = max(ours, key=Point.on_one_core)
    for part, cpu in (("the proxy's", best.proxy_cpu), ("Redis's", best.redis_cpu)):
        bench.compare(f"{title}: {part} CPU for each", "ms", 1000 * cpu / best.activations)
