"""Which peers may be trusting their copies of tokens and rules without a link to the leader.

Each peer is listed in Redis before it reads what it will trust, so that a leader also knows of those that
have never linked to it. The leader strikes off one that has been missing for long enough to be cut off.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError

from substrate.control.peers import leader_link
from substrate.storage import keys


class Listing:
    """The peer's end."""

    def __init__(self, name: str, redis: Redis) -> None:
        self._name = name
        self._redis: Any = redis

    async def add(self) -> None:
        async with _if_redis_answers():
            await self._redis.sadd(keys.PEERS, self._name)

    async def remove(self) -> None:
        """Once the peer serves nothing more, so that no change waits for it."""
        async with _if_redis_answers():
            await self._redis.srem(keys.PEERS, self._name)


class Roster:
    """The leader's end. `present` is a live view of the peers that hear of each change as it is made."""

    def __init__(self, redis: Redis, present: Collection[str]) -> None:
        self._redis: Any = redis
        self._present = present
        self._missing_since: dict[str, float] = {}
        self._awaited: set[str] | None = None
        self._writing = asyncio.Lock()

    async def awaited(self) -> set[str] | None:
        """The peers that are not linked, and may yet link. None if Redis has yet to say."""
        if self._awaited is None:
            async with _if_redis_answers():
                await self._read()
        return self._awaited

    async def admit(self, name: str) -> None:
        """List a peer that has linked, since it may have been struck off."""
        self._missing_since.pop(name, None)
        if self._awaited:
            self._awaited.discard(name)
        async with _if_redis_answers(), self._writing:
            await self._redis.sadd(keys.PEERS, name)

    def on_leave(self, name: str) -> None:
        self._missing_since[name] = time.monotonic()
        if self._awaited is not None:
            self._awaited.add(name)

    def restart_waits(self) -> None:
        """While our lease is in doubt, a missing peer may read that there is no leader, and trust itself."""
        self._missing_since.clear()

    async def is_anyone_missing(self) -> bool:
        """Whether a peer is neither present nor cut off. Raises if Redis does not answer."""
        missing, now = await self._read(), time.monotonic()
        self._missing_since = {name: self._missing_since.get(name, now) for name in missing}
        return len(self._cut_off()) < len(missing)

    async def strike_off(self) -> None:
        async with _if_redis_answers(), self._writing:
            await self.is_anyone_missing()
            if cut_off := self._cut_off():
                await self._redis.srem(keys.PEERS, *cut_off)

    async def _read(self) -> set[str]:
        """The listed peers that are not present."""
        missing = {name.decode() for name in await self._redis.smembers(keys.PEERS)}.difference(self._present)
        self._awaited = missing.intersection(missing if self._awaited is None else self._awaited)
        return missing

    def _cut_off(self) -> list[str]:
        oldest = time.monotonic() - leader_link.CUT_OFF_SECONDS
        return [name for name, since in self._missing_since.items() if since < oldest]


@asynccontextmanager
async def _if_redis_answers() -> AsyncIterator[None]:
    """While Redis takes no writes, no token or rule can change either."""
    with suppress(RedisError, OSError):
        async with asyncio.timeout(leader_link.REDIS_SECONDS):
            yield
