"""Counts the readers of each actor's log, so that they get its last lines before the actor ends."""

from __future__ import annotations

import asyncio
from contextlib import AbstractContextManager

from substrate.system.tally import Tally

LAST_LINES_SECONDS = 1


class LogFollowers:
    def __init__(self) -> None:
        self._counts: Tally[str] = Tally()

    def track(self, actor_id: str) -> AbstractContextManager[None]:
        return self._counts.counting(actor_id)

    async def let_catch_up(self, actor_id: str) -> None:
        if actor_id in self._counts:
            await asyncio.sleep(LAST_LINES_SECONDS)
