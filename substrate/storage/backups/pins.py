"""Takes backups, and keeps the snapshots and images that each one names.

One script copies every record inside Redis, and the scheduler's reference counts along with them. That copy
of the counts is the backup's pins, so no snapshot can go between the two.
"""

from __future__ import annotations

import asyncio
import builtins
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from redis.asyncio import Redis

from scheduler.records.scripts import KEY
from substrate.errors import NotFound, Unavailable
from substrate.proto import control_pb2 as pb
from substrate.storage import image_references, keys, version
from substrate.storage.backups.file import End, Head, Rows, Writer

# These describe live processes. So does any key that expires.
LEASES = (
    *(KEY[name] for name in ("batch", "workers", "beats", "draining")),
    keys.API_CONTROLLERS,
    keys.API_LOCKS,
)
COPY_SECONDS = 3600  # Frees the copies if the server dies while it reads them.
_BATCH = 200

STARTING_SECONDS = 30
_ATTEMPTS = 20

# KEYS: the index, the reference counts, the pins, then each record followed by its copy.
_TAKE = """
local name, now, seconds = unpack(ARGV)
redis.call('COPY', KEYS[2], KEYS[3])
redis.call('HSET', KEYS[1], name, now)
local copied = {}
for i = 4, #KEYS, 2 do
  if redis.call('PTTL', KEYS[i]) == -1 then
    redis.call('COPY', KEYS[i], KEYS[i + 1])
    redis.call('EXPIRE', KEYS[i + 1], seconds)
    copied[#copied + 1] = KEYS[i]
  end
end
return copied
"""


class Backups:
    def __init__(self, redis: Redis, key: bytes) -> None:
        self._redis: Any = redis
        self._key = key

    @asynccontextmanager
    async def taking(self) -> AsyncIterator[tuple[pb.Backup, AsyncGenerator[bytes]]]:
        """A new backup and its file. Unless the body ends normally, the backup is dropped."""
        now = time.time()
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{secrets.token_hex(2)}"
        prefix = keys.backup_copy_prefix(name).encode()
        records: builtins.list[bytes] = []
        complete = False
        try:
            records = await self._copy(name, now, prefix)
            records.append(await self._pin_images(name, prefix, records))
            yield await self._describe(name, now), self._file(name, prefix, records)
            complete = True
        finally:
            await asyncio.shield(self._tidy(name, [prefix + key for key in records], complete))

    async def list(self) -> builtins.list[pb.Backup]:
        found = await self._redis.hgetall(keys.BACKUPS)
        return [await self._describe(name.decode(), float(at)) for name, at in sorted(found.items())]

    async def drop(self, name: str) -> None:
        """Delete a backup's pins. The next thorough collection frees its snapshots."""
        if not await self._remove(name):
            raise NotFound(f'backup "{name[:80]}" not found: see `ax backup --list`')

    async def holding(self, snapshots: Sequence[str]) -> set[str]:
        """Those of `snapshots` that some backup names."""
        held: set[str] = set()
        for name in await self._redis.hkeys(keys.BACKUPS) if snapshots else ():
            counts = await self._redis.hmget(keys.backup_pins(name.decode()), snapshots)
            held.update(snapshot for snapshot, count in zip(snapshots, counts, strict=True) if count)
        return held

    async def images(self) -> tuple[set[str], float]:
        """The images that backups name, and when the last was taken that has no list of them, or else 0.

        A backup has no list at its very start, and none if release 0.1.0 took it.
        """
        named: set[str] = set()
        unlisted = 0.0
        for name, taken_at in (await self._redis.hgetall(keys.BACKUPS)).items():
            if (listed := await self._redis.get(keys.backup_images(name.decode()))) is None:
                unlisted = max(unlisted, float(taken_at))
            else:
                named.update(listed.decode().split())
        return named, unlisted

    async def snapshots(self, name: str) -> AsyncIterator[builtins.list[str]]:
        async for page in self._pages(self._redis.hscan, keys.backup_pins(name)):
            yield [snapshot.decode() for snapshot in page]

    async def _copy(self, name: str, now: float, prefix: bytes) -> builtins.list[bytes]:
        """Copy every record inside Redis, and return the keys that were copied.

        A script must be given its keys, so they are listed first. The transaction that runs it lists them
        again, and if one has appeared since, the copy is made afresh.
        """
        leases = {key.encode() for key in LEASES}
        known = {key.encode() for key in (*KEY.values(), keys.BACKUPS, keys.backup_pins(name))}
        try:
            for _ in range(_ATTEMPTS):
                await self._redis.set(keys.BACKUP_STARTING, name, ex=STARTING_SECONDS)
                known.update([key async for key in self._redis.scan_iter(keys.ALL_RECORDS, 1000)])
                pairs = [each for key in known - leases for each in (key, prefix + key)]
                given = [keys.BACKUPS, KEY["references"], keys.backup_pins(name), *pairs]
                transaction = self._redis.pipeline().keys(keys.ALL_RECORDS)
                transaction.eval(_TAKE, len(given), *given, name, now, COPY_SECONDS)
                present, copied = await transaction.execute()
                if known >= set(present) - leases:
                    return builtins.list(copied)
                known.update(present)
                await self._tidy(name, [prefix + key for key in copied], complete=False)
        finally:
            await self._redis.delete(keys.BACKUP_STARTING)
        raise Unavailable("new records kept appearing while the backup began; try again")

    async def _pin_images(self, name: str, prefix: bytes, records: Sequence[bytes]) -> bytes:
        """List the images that the copy names, in the records and in the copy. Returns the list's key."""
        copies = [prefix.decode() + key for key in image_references.RECORDS]
        made = sum(key.encode() in records for key in image_references.RECORDS)
        listed = " ".join(sorted(await image_references.named_in_copies(self._redis, copies, made)))
        key = keys.backup_images(name).encode()
        await self._redis.pipeline().set(key, listed).set(prefix + key, listed, ex=COPY_SECONDS).execute()
        return key

    async def _describe(self, name: str, created_at: float) -> pb.Backup:
        snapshots = await self._redis.hlen(keys.backup_pins(name))
        return pb.Backup(name=name, created_at=created_at, snapshots=snapshots)

    async def _remove(self, name: str) -> bool:
        transaction = self._redis.pipeline().hdel(keys.BACKUPS, name)
        transaction.unlink(keys.backup_pins(name), keys.backup_images(name))
        return bool((await transaction.execute())[0])

    async def _tidy(self, name: str, copies: Sequence[bytes], complete: bool) -> None:
        if not complete:
            await self._remove(name)
        for start in range(0, len(copies), _BATCH):
            await self._redis.unlink(*copies[start : start + _BATCH])

    async def _file(self, name: str, prefix: bytes, records: Sequence[bytes]) -> AsyncGenerator[bytes]:
        writer = Writer(self._key)
        yield writer.opening + writer.entry(Head(name, version.VERSION))
        for key in sorted(records):
            if (kind := (await self._redis.type(prefix + key)).decode()) != "none":
                async for rows in self._rows(prefix + key, kind):
                    yield writer.entry(Rows(key, kind, rows))
            if not await self._redis.exists(prefix + key):
                raise Unavailable("Redis lost the copy of the records before all of it was read; try again")
        yield writer.entry(End())

    async def _rows(self, key: bytes, kind: str) -> AsyncIterator[builtins.list[builtins.list[bytes]]]:
        """A key's content, in pages. DUMP's output would not load into every Redis."""
        redis = self._redis
        match kind:
            case "string":
                yield [[await redis.get(key)]]
            case "hash":
                async for page in self._pages(redis.hscan, key):
                    yield [[field, value] for field, value in page.items()]
            case "set":
                async for page in self._pages(redis.sscan, key):
                    yield [[member] for member in page]
            case "zset":
                async for page in self._pages(redis.zscan, key):
                    yield [[repr(float(score)).encode(), member] for member, score in page]
            case "stream":
                after = b"-"
                while page := await redis.xrange(key, after, count=_BATCH):
                    yield [[id, *(word for pair in fields.items() for word in pair)] for id, fields in page]
                    after = b"(" + page[-1][0]
            case _:
                raise TypeError(f"{key!r} is a {kind}, which a backup cannot hold")

    async def _pages(self, scan: Any, key: str | bytes) -> AsyncIterator[Any]:
        cursor = None
        while cursor != 0:
            cursor, page = await scan(key, cursor or 0, count=_BATCH)
            if page:
                yield page
