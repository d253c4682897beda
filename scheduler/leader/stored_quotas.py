"""Holds each atespace to its quotas of actors and of storage. No save is refused."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from scheduler.actor import Actor
from scheduler.errors import QuotaExceeded
from scheduler.leader.leadership import Leadership
from scheduler.policy import Quota
from scheduler.records.protocol import Change

_PAGE = 500
ALWAYS_KEPT = 4  # Checkpoints that an actor may keep past the quota, as a Task must for its outputs.


@dataclass(eq=False)
class Tally:
    """An atespace's actors and the bytes that they hold, with those that are being created."""

    quota: Quota
    actors: int = 0
    storage: int = 0
    counting: asyncio.Task[None] = field(init=False)
    # Until the records have been read: each actor's size, or None if it was deleted meanwhile.
    sizes: dict[str, int | None] | None = field(default_factory=dict)

    def require_room(self, atespace: str, count: int, size: int) -> None:
        most, storage, used = self.quota.actors, self.quota.storage, self.storage + self.quota.other_storage
        if count and most is not None and self.actors + count > most:
            raise QuotaExceeded(
                f'atespace "{atespace}" has a quota of {most} actors, and uses {self.actors}: '
                f"there is no room for {count} more",
                "actors",
            )
        if storage is not None and used + max(size, 1) > storage:
            wanted = f"{_in_words(size)} more" if size else "more"
            raise QuotaExceeded(
                f'atespace "{atespace}" has a quota of {_in_words(storage)} of storage, and uses '
                f"{_in_words(used)}: there is no room for {wanted}",
                "storage",
            )


class StoredQuotas:
    def __init__(self, leadership: Leadership) -> None:
        self._lead = leadership
        self._tallies: dict[str, Tally] = {}

    def set(self, atespace: str, quota: Quota | None) -> None:
        if quota is None:
            self._tallies.pop(atespace, None)
        elif atespace in self._tallies:
            self._tallies[atespace].quota = quota
        else:
            tally = self._tallies[atespace] = Tally(quota)
            tally.counting = self._lead.spawn(self._count(atespace, tally))

    async def tally(self, atespace: str) -> Tally | None:
        while (tally := self._tallies.get(atespace)) and tally.sizes is not None:
            await self._lead.result(tally.counting)
        return tally

    @asynccontextmanager
    async def reserving(self, actors: Sequence[Actor]) -> AsyncIterator[None]:
        """Set aside room for new actors of one atespace while they are written, or raise QuotaExceeded."""
        atespace = actors[0].atespace
        tally = self._tallies.get(atespace)
        if not tally or (tally.quota.actors, tally.quota.storage) == (None, None):
            yield
            return
        tally = await self.tally(atespace) or Tally(Quota())
        count, size = len(actors), sum(actor.held_bytes for actor in actors)
        self._require_room(tally, atespace, count, size)
        tally.actors, tally.storage = tally.actors + count, tally.storage + size
        try:
            yield
        finally:
            tally.actors, tally.storage = tally.actors - count, tally.storage - size

    async def require_storage(self, atespace: str) -> None:
        """Raise QuotaExceeded if the atespace may store nothing more."""
        if tally := await self.tally(atespace):
            self._require_room(tally, atespace, 0, 0)

    def _require_room(self, tally: Tally, atespace: str, count: int, size: int) -> None:
        try:
            tally.require_room(atespace, count, size)
        except QuotaExceeded as error:
            self._lead.quota_refusals[error.quota] += 1
            raise

    def on_write(self, before: Actor | None, after: Actor | None) -> None:
        if not (actor := after or before) or not (tally := self._tallies.get(actor.atespace)):
            return
        if tally.sizes is not None:
            tally.sizes[actor.id] = after.stored_bytes if after else None
        else:
            tally.actors += (after is not None) - (before is not None)
            tally.storage += (after.stored_bytes if after else 0) - (before.stored_bytes if before else 0)

    async def _count(self, atespace: str, tally: Tally) -> None:
        """Read the atespace's records, once in a term. What is written meanwhile wins over what is read."""
        records, retry, sizes, after = self._lead.records, self._lead.retry, tally.sizes, None
        assert sizes is not None
        while found := await retry(partial(records.page, atespace, None, after, _PAGE)):
            for actor in await retry(partial(records.load, [id for _, _, id in found])):
                sizes.setdefault(actor.id, actor.stored_bytes)
            after = found[-1][:2]
        await self._lead.write(Change())  # Each write that those reads saw has now been reported.
        present = [size for size in sizes.values() if size is not None]
        tally.actors, tally.storage, tally.sizes = len(present), sum(present), None


def _in_words(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB" if size >= 1 << 20 else f"{size} bytes"
