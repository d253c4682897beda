"""Traces' records in Redis: each one's head, and the latest trace of each name."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
from redis.asyncio import Redis

from substrate.errors import Incompatible, Unavailable
from substrate.storage import keys
from substrate.storage.moment import logged_script
from substrate.traces.segments import Head, TraceId

VERSION = 1
_PAGE = 200

# A deposed leader's late write would drop the next one's lines. Running it twice does no harm.
_WRITE = """
local heads, names, unsaved, state = unpack(KEYS)
if redis.call('HGET', state, 'writer') ~= ARGV[1] then return 0 end
for i = 2, #ARGV, 3 do
  local change, trace, value = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local name, owner = trace:match('(.*)/(.*)')
  if change == 'unsaved' then redis.call('SADD', unsaved, trace)
  elseif change == 'saved' then redis.call('SREM', unsaved, trace)
  elseif change == 'head' then
    if redis.call('HSET', heads, trace, value) == 1 then redis.call('HSET', names, name, owner) end
  elseif redis.call('HGET', heads, trace) == value then
    redis.call('HDEL', heads, trace)
    if redis.call('HGET', names, name) == owner then redis.call('HDEL', names, name) end
  end
end
return 1
"""


class TraceIndex:
    def __init__(self, redis: Redis) -> None:
        self._redis: Any = redis
        self._writer = secrets.token_hex(8)
        self._script = logged_script(redis, _WRITE)

    async def take_over(self) -> list[TraceId]:
        """Fence off earlier leaders, and return the traces that they left with unsaved lines."""
        batch = self._redis.pipeline().hset(keys.TRACE_STATE, "writer", self._writer)
        _, unsaved = await batch.smembers(keys.TRACES_UNSAVED).execute()
        return [_parse(trace) for trace in sorted(unsaved)]

    async def heads(self, traces: Sequence[TraceId]) -> list[Head | None]:
        found = await self._redis.hmget(keys.TRACE_HEADS, [str(trace) for trace in traces])
        return [_decode(stored) if stored else None for stored in found]

    async def latest_owners(self, names: Sequence[tuple[str, str]]) -> list[str]:
        """For each atespace and name, the owner of its latest trace. Empty if it has none."""
        found = await self._redis.hmget(keys.TRACE_NAMES, ["/".join(name) for name in names]) if names else []
        return [(owner or b"").decode() for owner in found]

    async def pages(self) -> AsyncIterator[dict[TraceId, Head]]:
        cursor = None
        while cursor != 0:
            cursor, found = await self._redis.hscan(keys.TRACE_HEADS, cursor or 0, count=_PAGE)
            yield {_parse(trace): _decode(stored) for trace, stored in found.items()}

    async def mark_unsaved(self, traces: Iterable[TraceId]) -> None:
        await self._write([("unsaved", str(trace), b"") for trace in traces])

    async def commit(self, heads: Mapping[TraceId, Head], saved: Collection[TraceId]) -> None:
        changes = [("head", str(trace), _encode(head)) for trace, head in heads.items()]
        await self._write(changes + [("saved", str(trace), b"") for trace in saved])

    async def remove(self, heads: Mapping[TraceId, Head]) -> None:
        """Delete these traces, except those that have grown since their heads were read."""
        await self._write([("remove", str(trace), _encode(head)) for trace, head in heads.items()])

    async def expired_before(self) -> float:
        """Segments older than this count as gone, whether or not a backup keeps them."""
        return float(await self._redis.hget(keys.TRACE_STATE, "expired") or 0)

    async def _write(self, changes: Sequence[tuple[str, str, bytes]]) -> None:
        used = [keys.TRACE_HEADS, keys.TRACE_NAMES, keys.TRACES_UNSAVED, keys.TRACE_STATE]
        if changes and not await self._script(used, [self._writer, *chain.from_iterable(changes)]):
            raise Unavailable("another server has taken over")


def _parse(trace: bytes) -> TraceId:
    return TraceId(*trace.decode().split("/"))


def _encode(head: Head) -> bytes:
    return bytes([VERSION]) + msgspec.msgpack.encode(head)


def _decode(stored: bytes) -> Head:
    if stored[0] > VERSION:
        raise Incompatible("a later release wrote this trace: upgrade")
    return msgspec.msgpack.decode(stored[1:], type=Head)
