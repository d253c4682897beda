"""Decides which sandboxes to create ahead of time, and when."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from substrate.system.background import Background

MAX_PRECREATED = 6  # runsc fixes a sandbox's limits when it creates it, so each pair of limits is a kind.
PER_KIND = 2  # So that replacing one can wait for an idle moment, and takes no CPU from a wake or a save.
IDLE_POLLS, IDLE_POLL_SECONDS = 50, 0.02

Kind = TypeVar("Kind", bound=Hashable)
Created = TypeVar("Created")


class Precreated(Generic[Kind, Created]):
    def __init__(
        self,
        create: Callable[[Kind], Coroutine[Any, Any, Created]],
        destroy: Callable[[Created], Awaitable[None]],
        is_quiet: Callable[[], bool],
    ) -> None:
        self._create, self._destroy, self._is_quiet = create, destroy, is_quiet
        self._entries: list[tuple[Kind, asyncio.Task[Created]]] = []  # The oldest first.
        self._background = Background()

    def take(self, kind: Kind) -> asyncio.Task[Created] | None:
        if (entry := next((entry for entry in self._entries if entry[0] == kind), None)) is None:
            return None
        self._entries.remove(entry)
        return entry[1]

    def add(self, kind: Kind) -> asyncio.Task[Created]:
        if len(self._entries) >= MAX_PRECREATED:
            self._entries.remove(least_missed := max(self._entries, key=lambda entry: self._stock(entry[0])))
            self._background.start(self._discard(least_missed[1]))
        self._entries.append((kind, creating := self._background.start(self._create(kind))))
        return creating

    def restock(self, kind: Kind) -> None:
        self._background.start(self._restock(kind))

    async def _restock(self, kind: Kind) -> None:
        for _ in range(PER_KIND):
            for _ in range(IDLE_POLLS):
                await asyncio.sleep(IDLE_POLL_SECONDS)
                if not self._stock(kind) or self._is_quiet():
                    break
            stock = self._stock(kind)
            if stock and (stock >= PER_KIND or len(self._entries) >= MAX_PRECREATED):
                return
            self.add(kind)

    def _stock(self, kind: Kind) -> int:
        return sum(entry[0] == kind for entry in self._entries)

    async def _discard(self, entry: asyncio.Task[Created]) -> None:
        await self._destroy(await entry)
