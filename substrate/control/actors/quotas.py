"""Stores atespaces' quotas, and hands them to the scheduler and the ledger, which enforce them."""

from __future__ import annotations

import asyncio

import msgspec
from msgspec.structs import asdict, replace
from redis.asyncio import Redis

from scheduler import Quota, Scheduler
from substrate.errors import InvalidArgument
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.ledger import Ledger, atespace_account
from substrate.storage.table import Table

NO_LIMIT = -1
_NAME = "quota"  # An atespace has one.


class Limits(msgspec.Struct, omit_defaults=True):
    running: int | None = None
    memory: int | None = None
    actors: int | None = None
    storage: int | None = None
    tokens: int | None = None

    def for_scheduler(self) -> Quota:
        return Quota(self.running, self.memory, self.actors, self.storage)


class Quotas:
    def __init__(self, redis: Redis, scheduler: Scheduler, ledger: Ledger) -> None:
        self._table = Table(redis, "quota", Limits)
        self._scheduler, self._ledger = scheduler, ledger
        self._limits: dict[str, Limits] = {}
        self._changing = asyncio.Lock()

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
            self._scheduler.set_quota(atespace, limits.for_scheduler() if limits != Limits() else None)
        return await self._show(atespace, limits)

    async def list(self, scope: str | None) -> list[pb.Quota]:
        found = sorted(each for each in self._limits.items() if scope in (None, each[0]))
        return [await self._show(atespace, limits) for atespace, limits in found]

    async def _show(self, atespace: str, limits: Limits) -> pb.Quota:
        used, waiting = await self._scheduler.quota_use(atespace)
        tokens = await self._ledger.spent(atespace_account(atespace))
        return pb.Quota(
            atespace=atespace,
            limits=pb.QuotaAmounts(**asdict(limits)),
            used=pb.QuotaAmounts(**asdict(used), tokens=tokens),
            waiting=waiting,
        )
