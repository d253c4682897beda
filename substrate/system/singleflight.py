"""Singleflight: concurrent callers with the same key share one run of the work."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from substrate.system.background import Background
from substrate.system.tally import Tally

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class SingleFlight(Generic[T]):
    """Shares work by key. With `linger`, it is cancelled that many seconds after its last waiter left."""

    def __init__(self, linger: float | None = None) -> None:
        self._linger = linger
        self._joinable: dict[Hashable, asyncio.Task[T]] = {}
        self._latest: dict[Hashable, asyncio.Task[T]] = {}
        self._waiters: Tally[object] = Tally()
        self._background = Background()

    async def join(self, key: Hashable, work: Work[T]) -> T:
        """The result of the work in progress for this key, which starts now if there is none."""
        task = self._joinable.get(key) or self._start(key, work)
        try:
            with self._waiters.counting(task):
                return await asyncio.shield(task)
        finally:
            if task not in self._waiters and self._linger is not None and not task.done():
                asyncio.get_running_loop().call_later(self._linger, self._cancel_if_unwanted, key, task)

    async def join_next(self, key: Hashable, work: Work[T]) -> T:
        """The result of work that starts no earlier than this call, so it is never stale."""
        previous = self._latest.get(key)

        async def after_previous() -> T:
            if previous:
                await asyncio.wait([previous])
            del self._joinable[key]
            return await work()

        return await self.join(key, after_previous)

    async def close(self) -> None:
        await self._background.cancel()

    def _start(self, key: Hashable, work: Work[T]) -> asyncio.Task[T]:
        def forget(task: object) -> None:
            for table in (self._joinable, self._latest):
                if table.get(key) is task:
                    del table[key]

        task = self._joinable[key] = self._latest[key] = self._background.start(work(), awaited=True)
        task.add_done_callback(forget)
        return task

    def _cancel_if_unwanted(self, key: Hashable, task: asyncio.Task[T]) -> None:
        if task not in self._waiters:
            if self._joinable.get(key) is task:
                del self._joinable[key]
            task.cancel()
