"""Keeps garbage collection away from images that are about to be named in a record.

A caller holds a name, waits out any deletion in progress, and only then asks whether the store has it. The
collector announces each deletion in Redis, and only then leaves out what has been held since it read the
records. So either the collector sees the hold, or the caller sees the result of the deletion.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from redis.asyncio import Redis

from scheduler.records.scripts import KEY
from substrate.errors import Unavailable
from substrate.storage import keys

DELETION_SECONDS = 300  # Longer than one request to the store can take, with its retries.
CANCELLED_SECONDS = 60  # A write to the records can outlive its caller.
_POLL_SECONDS = 0.05

_ANNOUNCE = """
if redis.call('HGET', KEYS[1], 'number') ~= ARGV[1] then return false end
for i = 2, #KEYS do if redis.call('EXISTS', KEYS[i]) == 1 then return false end end
for i = 2, #KEYS do redis.call('SET', KEYS[i], ARGV[1], 'EX', ARGV[2]) end
return 1
"""


class Holds:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis
        self._by_task: dict[asyncio.Task[Any], set[str]] = {}
        self._watched: set[str] | None = None

    def add(self, names: Iterable[str], task: asyncio.Task[Any] | None = None) -> None:
        """Hold names in the store until a task ends: by default this one, which serves one call."""
        task = task or asyncio.current_task()
        assert task
        if task not in self._by_task:
            self._by_task[task] = set()
            task.add_done_callback(self._release)
        self._by_task[task].update(names)
        if self._watched is not None:
            self._watched |= self._by_task[task]

    async def wait_for_deletion(self, store_key: str) -> None:
        while await self._redis.exists(keys.deleting_image(store_key)):  # An earlier leader may be at it.
            await asyncio.sleep(_POLL_SECONDS)

    @contextmanager
    def watching(self) -> Iterator[set[str]]:
        """The names that are held now, and as time passes, all that have been since."""
        self._watched = set().union(*self._by_task.values())
        try:
            yield self._watched
        finally:
            self._watched = None

    @asynccontextmanager
    async def deleting(self, term: int, store_keys: Iterable[str]) -> AsyncIterator[None]:
        """Announce a deletion by the leader of `term`. A later leader's holds are unknown to it."""
        marks = [keys.deleting_image(key) for key in store_keys]
        if not await self._redis.eval(_ANNOUNCE, 1 + len(marks), KEY["term"], *marks, term, DELETION_SECONDS):
            raise Unavailable("another server leads, or is still deleting images; try again")
        cancelled = False
        try:
            yield
        except asyncio.CancelledError:
            cancelled = True  # Its request to the store goes on, so the announcement must stand.
            raise
        finally:
            if not cancelled:
                await self._redis.delete(*marks)

    def _release(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            task.get_loop().call_later(CANCELLED_SECONDS, self._by_task.pop, task, None)
        else:
            self._by_task.pop(task, None)
