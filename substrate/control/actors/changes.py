"""Orders the requests that read an actor's record, change part of it, and write it back.

Only the leader writes records, and each term has its own `Changes`, so a lock in memory is enough.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from scheduler import Actor, Scheduler


@dataclass
class _Requests:
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    pauses: list[bool] = field(default_factory=list)  # Of each suspend (True) and resume under way.


class Changes:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._by_actor: weakref.WeakValueDictionary[str, _Requests] = weakref.WeakValueDictionary()

    async def apply(self, actor_id: str, change: Callable[[Actor], Awaitable[None]]) -> None:
        """Call `change` with the record as it is after every earlier change."""
        requests = self._by_actor.setdefault(actor_id, _Requests())

        async def locked() -> None:
            async with requests.changing:
                await change(await self._scheduler.get_by_id(actor_id))

        # A write lands even if its caller leaves, so the lock must outlast the caller too.
        await asyncio.shield(locked())

    @asynccontextmanager
    async def setting_pause(self, actor_id: str, paused: bool) -> AsyncIterator[None]:
        """Track a user's suspend or resume. It waits for earlier changes, and blocks no later one."""
        requests = self._by_actor.setdefault(actor_id, _Requests())
        async with requests.changing:
            requests.pauses.append(paused)
        try:
            yield
        finally:
            requests.pauses.remove(paused)

    def is_paused(self, actor: Actor) -> bool:
        """Whether the user wants it suspended, counting a suspend or resume that has not finished."""
        requests = self._by_actor.get(actor.id)
        return requests.pauses[-1] if requests and requests.pauses else actor.explicitly_suspended
