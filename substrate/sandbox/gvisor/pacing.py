"""Limits how many sandboxes are created, restored or checkpointed at once.

More than the cores can run finish no sooner, and take the CPU from actors that are serving.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

PATIENCE_SECONDS = 1.0  # Then a step goes ahead anyway, so that a large or stuck one holds up no other.


class Pacing:
    def __init__(self, at_once: int) -> None:
        self._permits = asyncio.Semaphore(at_once)

    @asynccontextmanager
    async def step(self) -> AsyncIterator[None]:
        permitted = False
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                permitted = await self._permits.acquire()
        try:
            yield
        finally:
            if permitted:
                self._permits.release()
