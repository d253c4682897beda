"""Reads the records as they were at one moment, in small steps, while the cluster works.

A scan returns every item that has not changed since the moment. The undo log, read after the scan, has the
others: see `scheduler.records.undo`. There is one log, so readers take turns.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.exceptions import RedisError

from scheduler.records import undo
from substrate.errors import Unavailable
from substrate.storage import keys
from substrate.system.background import Background

PAGE = 200
LEASE_SECONDS = 30  # Ends the log if its reader dies.
_POLL_SECONDS = 0.1

# The log's own fields have no NUL. `registrations` is counted up by the catalog's script.
_BEGIN = """
if redis.call('HSETNX', KEYS[1], 'reader', ARGV[1]) == 0 then return false end
redis.call('HSET', KEYS[1], 'registrations', redis.call('HGET', KEYS[2], 'registrations') or 0)
return redis.call('EXPIRE', KEYS[1], ARGV[2])
"""
_IF_OURS = "if redis.call('HGET', KEYS[1], 'reader') ~= ARGV[1] then return false end "
_RENEW = _IF_OURS + "return redis.call('EXPIRE', KEYS[1], ARGV[2])"
_END = _IF_OURS + "return redis.call('UNLINK', KEYS[1])"
_ONCE = "return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"
_FOR_PAIRS = "for i = 2, #ARGV, 2 do redis.call(ARGV[1], KEYS[1], ARGV[i], ARGV[i + 1]) end"

Word = str | bytes | float


class Changed(NamedTuple):
    kind: str
    key: bytes
    name: bytes
    old: bytes | None  # None if the item did not exist.


def logged_script(redis: Redis, source: str) -> Callable[[Sequence[Any], Sequence[Any]], Awaitable[Any]]:
    """As `redis.register_script`, for a script that changes records."""
    script = redis.register_script(undo.PRELUDE + source)
    return lambda used, arguments: script([*used, undo.KEY], arguments)


class LoggedKey:
    """Changes one key of the records. A plain command would put a later value into a backup."""

    def __init__(self, redis: Redis, key: str) -> None:
        self._key = key
        self._once, self._for_pairs = logged_script(redis, _ONCE), logged_script(redis, _FOR_PAIRS)

    async def write(self, command: str, *words: Word) -> Any:
        return await self._once([self._key], [command, *words])

    async def write_pairs(self, command: str, pairs: Iterable[tuple[Word, Word]]) -> None:
        """One HSET or ZADD of any number of pairs, or of none."""
        if words := list(chain.from_iterable(pairs)):
            await self._for_pairs([self._key], [command, *words])


async def pages(scan: Callable[..., Any], *arguments: Any, **options: Any) -> AsyncIterator[Any]:
    """The pages of a SCAN or HSCAN that are not empty."""
    cursor = None
    while cursor != 0:
        cursor, page = await scan(*arguments, cursor or 0, count=PAGE, **options)
        if page:
            yield page


class Moment:
    def __init__(self, redis: Any, server: str) -> None:
        self._redis, self._server, self._reader = redis, server, secrets.token_hex(8)

    @classmethod
    @asynccontextmanager
    async def now(cls, redis: Any) -> AsyncIterator[Moment]:
        moment, background = cls(redis, await _server_of(redis)), Background()
        try:
            while not await moment._run(_BEGIN):
                await asyncio.sleep(_POLL_SECONDS)
            background.start(moment._keep_renewing())
            yield moment
        finally:
            await asyncio.shield(moment._end(background))

    async def changed(self, hash_key: str = "") -> AsyncIterator[list[Changed]]:
        """What has changed since the moment, in one hash or anywhere."""
        match = f"hash {hash_key}\0*" if hash_key else "*\0*"
        async for page in pages(self._redis.hscan, undo.KEY, match=match):
            yield [_changed(field, old) for field, old in page.items()]

    async def require_whole(self) -> None:
        """Raise unless all that was read so far can be relied on. A scan means nothing to another server."""
        if not await self._run(_RENEW) or await _server_of(self._redis) != self._server:
            raise Unavailable("Redis restarted, or lost its log of changes, while it was read; try again")

    async def require_all_logged(self) -> None:
        both = self._redis.pipeline().hget(undo.KEY, "registrations").hget(keys.STORE_STATE, "registrations")
        logged, all_of_them = await both.execute()
        if int(logged or 0) != int(all_of_them or 0):
            raise Unavailable("a worker of release 0.1.0 saved an actor meanwhile; finish the upgrade first")

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 6)
            with suppress(RedisError):
                await self._run(_RENEW)

    async def _end(self, background: Background) -> None:
        await background.cancel()
        await self._run(_END)

    async def _run(self, script: str) -> Any:
        return await self._redis.eval(script, 2, undo.KEY, keys.STORE_STATE, self._reader, LEASE_SECONDS)


async def values_at_moment(redis: Any, hash_key: str, names: Sequence[str]) -> list[bytes]:
    """What the present reader, if any, will find in these fields. Empty unless they have changed since."""
    found = await redis.hmget(undo.KEY, [f"hash {hash_key}\0{name}" for name in names])
    return [(old or b"")[1:] for old in found]


def _changed(field: bytes, old: bytes) -> Changed:
    kind, _, item = field.partition(b" ")
    key, _, name = item.partition(b"\0")
    return Changed(kind.decode(), key, name, old[1:] if old else None)


async def _server_of(redis: Any) -> str:
    return str((await redis.info("server"))["run_id"])
