"""What a wake and its eviction cost the real scheduler and Redis, on simulated workers with full memory."""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict

import psutil

from bench.harness import Bench
from scheduler import (
    ActivationId,
    Actor,
    Launch,
    NewActor,
    Policy,
    Reason,
    RedisRecords,
    Resident,
    Saved,
    Scheduler,
    Started,
    State,
    WorkerInfo,
    WorkerLease,
)
from scheduler.records.protocol import Change
from substrate.cluster.redis_server import RedisServer
from substrate.storage.backend import connect_redis

# Workers, and residents on each. The first is the baseline.
CLUSTERS = ((4, 16), (16, 4096), (512, 16))
QUICK_CLUSTERS = ((4, 16), (4, 256))
SLOTS, ACTOR_BYTES = 16, 32 << 20
CALLERS, WARM_UP = 32, 100
LEASE_SECONDS = 3600  # So that no worker need renew.


class InstantFleet:
    """Workers whose every step takes no time."""

    def __init__(self) -> None:
        self._held: defaultdict[str, dict[ActivationId, Resident]] = defaultdict(dict)
        self.saves = 0

    def hold(self, activation_id: ActivationId) -> None:
        self._held[activation_id.worker][activation_id] = Resident(activation_id, False, ACTOR_BYTES)

    async def start(self, launch: Launch) -> Started:
        self.hold(launch.activation_id)
        return Started("cached", ACTOR_BYTES)

    async def save(self, activation_id: ActivationId, snapshot: str, reason: Reason) -> Saved:
        self.saves += 1
        return Saved(True, frozenset(), False, ACTOR_BYTES, 1, 1)

    async def await_start(self, activation_id: ActivationId) -> bool:
        return True

    async def release(self, activation_id: ActivationId, committed: bool) -> None:
        self._held[activation_id.worker].pop(activation_id, None)

    async def residents(self, worker: str) -> list[Resident]:
        return list(self._held[worker].values())

    async def proceed(self, activation_id: ActivationId, committed: bool) -> None: ...

    async def terminate(self, activation_id: ActivationId) -> None: ...

    async def thaw(self, activation_id: ActivationId) -> None: ...


async def _fill(records: RedisRecords, fleet: InstantFleet, workers: list[str], each: int) -> list[str]:
    """Leave running actors for the scheduler to take over, which is quicker than waking them."""
    term = await records.acquire("filler", "", LEASE_SECONDS)
    assert term
    ids = []
    for sequence, worker in enumerate(workers, 1):
        actors = [
            Actor(id, "default", id, b"", ACTOR_BYTES, 0.0, state=State.RUNNING, worker=worker, epoch=1)
            for id in (f"{worker}-{number}" for number in range(each))
        ]
        await records.write(term, sequence, [Change([(None, actor) for actor in actors])])
        for actor in actors:
            fleet.hold(ActivationId(worker, actor.id, actor.epoch))
            ids.append(actor.id)
    await records.resign(term)
    return ids


async def measure(server: RedisServer, workers: int, each: int, cycles: int) -> tuple[float, float]:
    """CPU milliseconds for each cycle, in the leader and in Redis."""
    redis = await connect_redis(server.url)
    await redis.flushall()
    names, records, fleet = list(map(str, range(workers))), RedisRecords(redis), InstantFleet()
    for name in names:
        info = WorkerInfo(name, name, name, 1, "", SLOTS, each * ACTOR_BYTES, max_residents=2 * each)
        await WorkerLease(redis, info, LEASE_SECONDS).register()
    residents = await _fill(records, fleet, names, each)
    # With no reserve of memory, every placement evicts one actor, and nothing else does.
    scheduler = Scheduler(records, fleet, Policy(reserve_after=math.inf))
    await scheduler.start("bench")

    async def wake(waiting: list[str]) -> None:
        while waiting:
            async with scheduler.acquire(waiting.pop(), timeout=60):
                pass

    async def cycle(ids: list[str]) -> None:
        await asyncio.gather(*(wake(ids) for _ in range(CALLERS)))

    def cpu() -> tuple[float, float]:
        return time.process_time(), sum(psutil.Process(server.pid).cpu_times()[:2])

    await cycle(residents)  # So that each has a last use.
    # Every worker must have had its turn: its first eviction sorts all the residents that it was filled with.
    warm_up = WARM_UP + 2 * workers
    new = [NewActor("default", f"a{number}", b"", ACTOR_BYTES) for number in range(warm_up + cycles)]
    ids = [actor.id for actor in await asyncio.gather(*map(scheduler.create, new))]
    await cycle(ids[:warm_up])
    before, saves = cpu(), fleet.saves
    await cycle(ids[warm_up:])
    leader, in_redis = (1000 * (end - start) / cycles for start, end in zip(before, cpu(), strict=True))
    assert fleet.saves - saves == cycles, f"{cycles} placements caused {fleet.saves - saves} evictions"
    await scheduler.stop()
    await redis.aclose()
    return leader, in_redis


def run(bench: Bench) -> None:
    server = RedisServer(bench.scratch / "leader-redis")
    server.start()
    try:
        baseline, baseline_name = None, ""
        for workers, each in QUICK_CLUSTERS if bench.quick else CLUSTERS:
            leader, records = asyncio.run(measure(server, workers, each, bench.rounds(3000)))
            size = f"{workers * each:,} residents on {workers} workers"
            name, at_most = f"{size}: the leader's CPU for a placement that evicts", baseline and 1.5
            bench.compare(name, "ms", leader, baseline, baseline_name, at_most=at_most)
            bench.compare(f"{size}: Redis's CPU for it", "ms", records)
            baseline, baseline_name = baseline or leader, baseline_name or size
    finally:
        server.stop()
