"""Stores atespaces' quotas, and hands them to the scheduler and the ledger, which enforce them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace
from redis.asyncio import Redis
from redis.exceptions import RedisError

from scheduler import Quota, Scheduler
from snapshot import SnapshotError
from substrate.errors import InvalidArgument
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.ledger import Ledger, atespace_account
from substrate.storage.table import Table
from substrate.system.singleflight import SingleFlight

T = TypeVar("T")

NO_LIMIT = -1
RECOUNT_SECONDS = 300
_NAME = "quota"  # An atespace has one.


class Limits(msgspec.Struct, omit_defaults=True):
    running: int | None = None
    memory: int | None = None
    actors: int | None = None
    storage: int | None = None
    tokens: int | None = None

    def for_scheduler(self, other_storage: int = 0) -> Quota:
        return Quota(self.running, self.memory, self.actors, self.storage, other_storage)


class Quotas:
    def __init__(
        self, redis: Redis, scheduler: Scheduler, ledger: Ledger, count_other: Callable[[str], Awaitable[int]]
    ) -> None:
        """`count_other` gives the bytes that an atespace stores besides its actors."""
        self._count_other, self._other = count_other, dict[str, int]()
        self._table = Table(redis, "quota", Limits)
        self._scheduler, self._ledger = scheduler, ledger
        self._limits: dict[str, Limits] = {}
        self._changing, self._counting = asyncio.Lock(), SingleFlight[None]()

    async def load(self) -> dict[str, Quota]:
        """For `Scheduler.start`, which calls it once this server leads, and before any actor wakes."""
        for atespace, _, limits in await self._table.list(None):
            self._limits[atespace], self._ledger.quotas[atespace] = limits, limits.tokens
        return {atespace: limits.for_scheduler() for atespace, limits in self._limits.items()}

    async def change(self, atespace: str, changes: pb.QuotaAmounts) -> pb.Quota:
        given = {field.name: value for field, value in changes.ListFields()}
        for name, value in given.items():
            if value < NO_LIMIT:
                raise InvalidArgument(f"a quota of {name} cannot be {value}: give {NO_LIMIT} for no limit")
        given = {name: None if value == NO_LIMIT else value for name, value in given.items()}
        async with self._changing:
            if (limits := replace(self._limits.get(atespace, Limits()), **given)) != Limits():
                await self._table.put(atespace, _NAME, limits)
                self._limits[atespace] = limits
            elif atespace in self._limits:
                await self._table.remove(atespace, _NAME)
                del self._limits[atespace]
            self._ledger.quotas[atespace] = limits.tokens
            other = self._other.get(atespace, 0)
            self._scheduler.set_quota(atespace, limits.for_scheduler(other) if limits != Limits() else None)
        return await self._show(atespace, limits)

    async def recount(self, atespace: str) -> None:
        """Tell the scheduler what an atespace with a quota now stores besides its actors."""
        if atespace in self._limits:
            await self._counting.join_next(atespace, partial(self._recount, atespace))

    async def counting(self, atespace: str, change: Awaitable[T]) -> T:
        """Carry out a change to the atespace's templates, even if the caller leaves, and then recount."""
        result = await asyncio.shield(change)
        await self.recount(atespace)
        return result

    async def keep_recounting(self) -> None:
        """For a new leader, and for cached build steps, which expire."""
        while True:
            for atespace in list(self._limits):
                with suppress(RedisError, SnapshotError):  # Others report an outage.
                    await self.recount(atespace)
            await asyncio.sleep(RECOUNT_SECONDS)

    async def require_storage(self, atespace: str) -> None:
        """Raise QuotaExceeded if the atespace may store nothing more."""
        await self.recount(atespace)
        await self._scheduler.require_storage(atespace)

    async def _recount(self, atespace: str) -> None:
        other = await self._count_other(atespace)
        if (limits := self._limits.get(atespace)) and other != self._other.get(atespace, 0):
            self._other[atespace] = other
            self._scheduler.set_quota(atespace, limits.for_scheduler(other))

    async def list(self, scope: str | None) -> list[pb.Quota]:
        found = sorted(each for each in self._limits.items() if scope in (None, each[0]))
        return [await self._show(atespace, limits) for atespace, limits in found]

    async def _show(self, atespace: str, limits: Limits) -> pb.Quota:
        await self.recount(atespace)
        used, waiting = await self._scheduler.quota_use(atespace)
        tokens = await self._ledger.spent(atespace_account(atespace))
        storage = None if used.storage is None else used.storage + self._other.get(atespace, 0)
        return pb.Quota(
            atespace=atespace,
            limits=pb.QuotaAmounts(**asdict(limits)),
            used=pb.QuotaAmounts(
                running=used.running, memory=used.memory, actors=used.actors, storage=storage, tokens=tokens
            ),
            waiting=waiting,
        )
