"""Turns the records of one moment into a backup's entries. DUMP's output would not load into every Redis."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator
from itertools import chain
from typing import Any

import msgspec

from scheduler.records.scripts import KEY
from substrate.storage import keys
from substrate.storage.backups.file import Removed, Rows
from substrate.storage.moment import PAGE, Moment

# These describe live processes. So does any key that expires.
LEASES = frozenset(
    key.encode()
    for key in (
        *(KEY[name] for name in ("batch", "leader", "workers", "beats", "draining")),
        keys.API_CONTROLLERS,
        keys.API_LOCKS,
    )
)
_KEYS_AT_ONCE = 50


async def entries(redis: Any, moment: Moment) -> AsyncIterator[list[Rows | Removed]]:
    """What a scan finds, and then the entries that take back each change since the moment."""
    streams: set[bytes] = set()  # A scan may find a key twice, and only a stream cannot be loaded twice.
    cursor = None
    while cursor != 0:
        cursor, found = await redis.scan(cursor or 0, keys.ALL_RECORDS, _KEYS_AT_ONCE)
        unread = await _lasting(redis, set(found) - LEASES - streams)
        streams.update(key for key, kind, _ in unread if kind == "stream")
        while unread:
            rows, unread = await _next_pages(redis, unread)
            yield [*rows]

    async for changes in moment.changed():
        back: defaultdict[tuple[bytes, Any], list[list[bytes]]] = defaultdict(list)
        added: defaultdict[tuple[bytes, Any], list[bytes]] = defaultdict(list)
        for kind, key, name, old in changes:
            if key in LEASES:
                continue
            if old is None:
                added[key, kind].append(name)
            else:
                back[key, kind].append(_row(kind, name, old))
        yield [
            *(Rows(*item, rows) for item, rows in back.items()),
            *(Removed(*item, names) for item, names in added.items()),
        ]


_Unread = list[tuple[bytes, Any, Any]]  # Each key, its kind, and the cursor of its next page.


async def _lasting(redis: Any, found: set[bytes]) -> _Unread:
    pipeline = redis.pipeline(transaction=False)
    for key in found:
        pipeline.type(key).pttl(key)
    replies = await pipeline.execute()
    described = zip(found, replies[::2], replies[1::2], strict=True)
    return [(key, kind.decode(), 0) for key, kind, ttl in described if ttl == -1 and kind != b"none"]


async def _next_pages(redis: Any, unread: _Unread) -> tuple[list[Rows], _Unread]:
    """A page of each key that is not begun, which is all of most keys, or else one more page of one."""
    now, later = (unread[:1], unread[1:]) if unread[0][2] else (unread, [])
    count, pipeline = max(PAGE // len(now), 10), redis.pipeline(transaction=False)
    for key, kind, cursor in now:
        match kind:
            case "string":
                pipeline.get(key)
            case "hash" | "set" | "zset":
                getattr(pipeline, f"{kind[0]}scan")(key, cursor, count=count)
            case "stream":
                pipeline.xrange(key, cursor or "-", count=count)
            case _:
                raise TypeError(f"{key!r} is a {kind}, which a backup cannot hold")
    parts = []
    for (key, kind, _), reply in zip(now, await pipeline.execute(), strict=True):
        cursor, rows = _parse(kind, reply, count)
        if rows:
            parts.append(Rows(key, kind, rows))
        if cursor:
            later.append((key, kind, cursor))
    return parts, later


def _parse(kind: str, reply: Any, count: int) -> tuple[Any, list[list[bytes]]]:
    match kind:
        case "string":
            return 0, [] if reply is None else [[reply]]
        case "hash":
            return reply[0], [[field, value] for field, value in reply[1].items()]
        case "set":
            return reply[0], [[member] for member in reply[1]]
        case "zset":
            return reply[0], [[repr(float(score)).encode(), member] for member, score in reply[1]]
    after = len(reply) == count and b"(" + reply[-1][0]  # A short page ends it, though more may come.
    return after, [[id, *chain(*fields.items())] for id, fields in reply]


def _row(kind: str, name: bytes, old: bytes) -> list[bytes]:
    if kind == "stream":  # Its id is past, so it goes last. Work that is queued twice does no harm.
        return [b"*", *(word.encode() for word in msgspec.msgpack.decode(old))]
    return {"string": [old], "hash": [name, old], "set": [name], "zset": [old, name]}[kind]
