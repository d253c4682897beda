"""What the leader does after Redis has lost writes: it holds the cluster until an administrator accepts.

Nobody knows all that was lost. A token may be valid again, or an egress rule back, so nothing runs on such
records. Meanwhile the actors that are known to have gone back are marked as rolled back.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from redis.exceptions import RedisError

import scheduler
from scheduler import Event, Scheduler
from snapshot import Collector, Repository, StoreError
from substrate.errors import Unavailable
from substrate.storage import keys, lost_writes
from substrate.storage.replicated import ReplicatedRedis

log = logging.getLogger(__name__)

POLL_SECONDS = 1
SETTLE_SECONDS = 60  # Far longer than the leases of the workers that were ended.
_BATCH = 200


@dataclass
class Recovery:
    redis: Any
    scheduler: Scheduler
    repository: Repository
    load_tokens: Callable[[], Awaitable[None]]
    reason: str = ""  # Why the cluster is held.
    _marking: asyncio.Lock = field(default_factory=asyncio.Lock)

    def on_event(self, event: Event) -> None:
        if event.kind in ("woke", "deleted"):
            reached = event.actor.epoch if event.kind == "woke" else lost_writes.DELETED
            lost_writes.remember(event.actor.id, reached)

    async def examine(self) -> str:
        """Before a new leader serves: why it must hold the cluster, if it must."""
        try:
            await self._compare_with_store(only_if_unwitnessed=True)
        except StoreError as error:
            raise scheduler.Unavailable(f"cannot compare the records with the store: {error}") from error
        self.reason = await lost_writes.reason(self.redis)
        if self.reason:
            log.error("%s", self.reason)
        return self.reason

    async def run(self) -> None:
        while self.reason or isinstance(self.redis, ReplicatedRedis):
            with suppress(RedisError, StoreError, scheduler.Unavailable):  # Others report an outage.
                await self._compare_with_store()
                await self._mark_actors()
            await asyncio.sleep(POLL_SECONDS)

    async def accept(self) -> None:
        """Take the records as the truth, and serve again."""
        if not self.reason:
            return
        for _ in range(SETTLE_SECONDS // POLL_SECONDS):
            if await self._mark_actors():
                break
            await asyncio.sleep(POLL_SECONDS)
        else:
            raise Unavailable("some actors that went back are still on their old workers; try again")
        if await lost_writes.reason(self.redis) not in ("", self.reason):
            raise Unavailable("Redis has lost writes once more; see `ax check`")
        await self.redis.hdel(keys.LOST_WRITES, "reason")
        await self.load_tokens()
        self.reason = ""
        self.scheduler.end_hold()
        log.warning("the records were accepted as they are, after lost writes")

    async def _mark_actors(self) -> bool:
        """Roll back the actors that got further than their records say. Returns whether none is left."""
        async with self._marking:
            cursor = None
            while cursor != 0:
                cursor, page = await self.redis.zscan(keys.REACHED_EPOCHS, cursor or 0, count=_BATCH)
                marked = await asyncio.gather(*(self._mark(id.decode(), epoch) for id, epoch in page))
                if done := [id for (id, _), is_done in zip(page, marked, strict=True) if is_done]:
                    await self.redis.zrem(keys.REACHED_EPOCHS, *done)
            return not await self.redis.exists(keys.REACHED_EPOCHS)

    async def _mark(self, id: str, epoch: float) -> bool:
        try:
            if epoch == lost_writes.DELETED:
                epoch, lost = (await self.scheduler.get_by_id(id)).epoch + 1, "deletion"
            else:
                lost = "latest state"
            return await self.scheduler.went_back(id, int(epoch), f"Redis lost its {lost} in a fail-over")
        except scheduler.NotFound:
            return True

    async def _compare_with_store(self, *, only_if_unwitnessed: bool = False) -> None:
        """After a fail-over, look for snapshots that the records lack. That needs no surviving process."""
        if not isinstance(self.redis, ReplicatedRedis):
            return
        history = str((await self.redis.info("replication"))["master_replid"])
        last = str(await self.redis.hget(keys.LOST_WRITES, "compared") or b"", "utf-8")  # type: ignore[arg-type]
        if last == history or (only_if_unwitnessed and last in lost_writes.seen_histories):
            return
        is_known = not last or (await self.repository.catalog.state()).outdated  # As after a restore.
        if not is_known and await Collector(self.repository).is_newer_than_records():
            await lost_writes.report(self.redis.execute_command, history)
        await self.redis.hset(keys.LOST_WRITES, "compared", history)
