"""Takes backups, and keeps the snapshots and images that each one names.

A backup reads the records of one moment, and its pins are a copy of that moment's reference counts. Until the
copy is complete, the undo log tells which snapshots were in use then, so none can go between the two.
"""

from __future__ import annotations

import asyncio
import builtins
import secrets
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import IO, Any

from redis.asyncio import Redis

from scheduler.records.scripts import KEY
from substrate.errors import NotFound, Unavailable
from substrate.proto import control_pb2 as pb
from substrate.storage import image_references, keys, version
from substrate.storage.backups import reading
from substrate.storage.backups.file import End, Head, Writer
from substrate.storage.moment import Moment, pages, values_at_moment


class Backups:
    def __init__(self, redis: Redis, key: bytes) -> None:
        self._redis: Any = redis
        self._key = key

    @asynccontextmanager
    async def spooled(self) -> AsyncIterator[tuple[pb.Backup, IO[bytes]]]:
        """As `taking`, through a temporary file, so that a slow reader does not keep the undo log open."""
        try:
            with tempfile.TemporaryFile(prefix="ax-backup-") as spool:
                async with self.taking() as (backup, file), aclosing(file):
                    async for data in file:
                        await asyncio.to_thread(spool.write, data)
                async with self._dropped_on_failure(backup.name):
                    spool.seek(0)
                    yield backup, spool
        except OSError as error:
            raise Unavailable(f"the server cannot keep the backup in its temporary folder: {error}") from None

    @asynccontextmanager
    async def taking(self) -> AsyncIterator[tuple[pb.Backup, AsyncGenerator[bytes]]]:
        """A new backup and its file. Unless the body ends normally, the backup is dropped."""
        async with Moment.now(self._redis) as moment:
            now = time.time()
            name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{secrets.token_hex(2)}"
            async with self._dropped_on_failure(name):
                await self._redis.hset(keys.BACKUPS, name, now)
                await self._pin_snapshots(name, moment)
                images = await image_references.named_at(self._redis, moment, image_references.RECORDS)
                await self._redis.set(keys.backup_images(name), " ".join(sorted(images)))
                yield await self._describe(name, now), self._file(name, moment)

    async def list(self) -> builtins.list[pb.Backup]:
        found = await self._redis.hgetall(keys.BACKUPS)
        return [await self._describe(name.decode(), float(at)) for name, at in sorted(found.items())]

    async def drop(self, name: str) -> None:
        """Delete a backup's pins. The next thorough collection frees its snapshots."""
        if not await self._remove(name):
            raise NotFound(f'backup "{name[:80]}" not found: see `ax backup --list`')

    async def holding(self, snapshots: Sequence[str]) -> set[str]:
        """Those of `snapshots` that some backup names."""
        if not snapshots:
            return set()
        counts = await values_at_moment(self._redis, KEY["references"], snapshots)
        held = {snapshot for snapshot, count in zip(snapshots, counts, strict=True) if count}
        for name in await self._redis.hkeys(keys.BACKUPS):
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
        async for page in pages(self._redis.hscan, keys.backup_pins(name)):
            yield [snapshot.decode() for snapshot in page]

    async def _pin_snapshots(self, name: str, moment: Moment) -> None:
        pins = keys.backup_pins(name)
        async for page in pages(self._redis.hscan, KEY["references"]):
            await self._redis.hset(pins, mapping=page)
        async for changes in moment.changed(KEY["references"]):
            if earlier := {change.name: change.old for change in changes if change.old}:
                await self._redis.hset(pins, mapping=earlier)
            if later := [change.name for change in changes if not change.old]:
                await self._redis.hdel(pins, *later)

    async def _describe(self, name: str, created_at: float) -> pb.Backup:
        snapshots = await self._redis.hlen(keys.backup_pins(name))
        return pb.Backup(name=name, created_at=created_at, snapshots=snapshots)

    @asynccontextmanager
    async def _dropped_on_failure(self, name: str) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await asyncio.shield(self._remove(name))
            raise

    async def _remove(self, name: str) -> bool:
        transaction = self._redis.pipeline().hdel(keys.BACKUPS, name)
        transaction.unlink(keys.backup_pins(name), keys.backup_images(name))
        return bool((await transaction.execute())[0])

    async def _file(self, name: str, moment: Moment) -> AsyncGenerator[bytes]:
        writer = Writer(self._key)
        yield writer.opening + writer.entry(Head(name, version.VERSION))
        async for entries in reading.entries(self._redis, moment):
            yield b"".join(map(writer.entry, entries))
        await moment.require_whole()
        await moment.require_all_logged()
        yield writer.entry(End())
