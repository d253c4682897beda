"""The `ax_held_bytes` metric: sums the store's packs in the background, so that a scrape is quick."""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress

from redis.asyncio import Redis
from redis.exceptions import RedisError

from substrate.storage import keys

UNIT = 256  # A pack's record starts with its size in these.
PERIOD_SECONDS = 2
REST_PER_WORK = 200  # Counting takes about half a percent of Redis's time, however many packs there are.

_SUM_PAGE = """
local page, units = redis.call('HSCAN', KEYS[1], ARGV[1], 'COUNT', 250), 0
for i = 2, #page[2], 2 do units = units + cmsgpack.unpack(page[2][i])[1] end
return {page[1], units}
"""


class HeldBytes:
    def __init__(self, redis: Redis) -> None:
        self.total: int | None = None  # None until the first count ends.
        self._redis = redis
        self._sum_page = redis.register_script(_SUM_PAGE)
        self._counted: list[object] = []

    async def run(self) -> None:
        while True:
            with suppress(RedisError, OSError):  # The scheduler reports an outage.
                await self.refresh()
            await asyncio.sleep(PERIOD_SECONDS)

    async def refresh(self) -> None:
        """Update `total`, if a pack has been added, deleted or queued for repacking."""
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.hget(keys.STORE_STATE, "registrations")
        pipeline.hlen(keys.STORE_PACKS)
        pipeline.zcard(keys.STORE_SPARSE)
        marks = await pipeline.execute()
        # Twice after each change, because a repacked pack's new size is recorded a little later.
        if self._counted != [marks, marks]:
            self.total = await self._count()
            self._counted = [*self._counted[-1:], marks]

    async def _count(self) -> int:
        cursor, total = 0, 0
        while True:
            began = time.monotonic()
            position, units = await self._sum_page([keys.STORE_PACKS], [cursor])
            cursor, total = int(position), total + int(units) * UNIT
            if not cursor:
                return total
            await asyncio.sleep(min((time.monotonic() - began) * REST_PER_WORK, PERIOD_SECONDS))
