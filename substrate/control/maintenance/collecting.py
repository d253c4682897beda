"""Garbage collection: deletes the snapshots that neither the scheduler nor a backup refers to."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import msgspec
from redis.asyncio import Redis

from scheduler import Scheduler
from snapshot import Collector, CollectReport, Repository
from substrate.model.error_mapping import as_user_error
from substrate.storage import keys, lost_writes
from substrate.storage.backups.pins import Backups
from substrate.storage.replicated import lacks_replica

log = logging.getLogger(__name__)

QUICK_SECONDS = 5
THOROUGH_SECONDS = 3600
RELEASED_BATCH = 500
_NO_REPLICA = "no replica of Redis is in step, so a fail-over could bring back records that need the data"


class Pass(msgspec.Struct):
    at: float
    registrations: int  # How many packs had ever been written.


def is_thorough_due(last: Pass, now: Pass) -> bool:
    """Whether a pass over every record is due: enough time has passed, and something was written."""
    return now.registrations != last.registrations and abs(now.at - last.at) >= THOROUGH_SECONDS


@dataclass
class Collection:
    redis: Redis
    scheduler: Scheduler
    repository: Repository
    backups: Backups
    release_strays: Callable[[], Awaitable[None]]  # Unpins snapshots with no owner, before a thorough pass.
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    def __post_init__(self) -> None:
        self._collector = Collector(self.repository)

    async def run(self) -> None:
        refused = None
        while True:
            await asyncio.sleep(QUICK_SECONDS)
            try:
                report = await self.collect_as_due()
            except Exception as error:
                log.warning("collection failed: %s", error, exc_info=as_user_error(error) is None)
                continue
            if report.refused and not refused:
                log.warning("collection has stopped: %s", report.refused)
            refused = report.refused

    async def collect_as_due(self) -> CollectReport:
        if not (stored := await self.redis.get(keys.LAST_COLLECTION)):
            await self.redis.set(keys.LAST_COLLECTION, stored := msgspec.json.encode(Pass(time.time(), 0)))
        last = msgspec.json.decode(stored, type=Pass)
        return await self.collect(thorough=is_thorough_due(last, await self._now()))

    async def collect(self, *, thorough: bool, grace: float = 0, adopt: bool = False) -> CollectReport:
        async with self._one_at_a_time:
            if lost := await lost_writes.reason(self.redis):
                return CollectReport(refused=lost)
            if adopt:
                await self._collector.adopt()
            if lacks_replica(self.redis):
                return CollectReport(refused=_NO_REPLICA)
            began = await self._now() if thorough else None
            if thorough:
                await self.release_strays()
            while released := await self.scheduler.released(RELEASED_BATCH):
                await self.repository.forget(list(set(released) - await self.backups.holding(released)))
                await self.scheduler.acknowledge_released(released)
            report = await self._collector.collect(self.referenced, thorough=thorough, grace=grace)
            if began and not grace:
                await self.redis.set(keys.LAST_COLLECTION, msgspec.json.encode(began))
            return report

    async def refusal(self) -> str | None:
        """Why nothing may be deleted from the store, if that is so."""
        return (await self.collect(thorough=False)).refused

    async def referenced(self, snapshots: Sequence[str]) -> set[str]:
        """Those still in use. The scheduler is asked first: no later backup can name what it released."""
        live = await self.scheduler.referenced(snapshots)
        return live | await self.backups.holding([each for each in snapshots if each not in live])

    async def _now(self) -> Pass:
        return Pass(time.time(), (await self.repository.catalog.state()).registrations)
