"""Puts a backup into an empty Redis: all of it, or nothing."""

from __future__ import annotations

from itertools import chain
from pathlib import Path

from redis.asyncio import Redis

from snapshot import ObjectStore, Repository, WrongCatalog
from substrate.errors import SetupError
from substrate.storage import keys, version
from substrate.storage.backups.file import Reader, Removed, Rows
from substrate.storage.catalog import RedisCatalog
from substrate.storage.moment import pages

_COMMANDS = {"string": "SET", "hash": "HSET", "set": "SADD", "zset": "ZADD"}
_REMOVALS = {"hash": "HDEL", "set": "SREM", "zset": "ZREM"}
_ROWS_AT_ONCE = 2000


async def restore_records(path: Path, redis: Redis, store: ObjectStore, key: bytes) -> str:
    """Load a backup, and return its name. No server starts on the records until they are complete."""
    with path.open("rb") as file:
        backup = Reader(file, key)
        version.require_known(backup.head.version)
        if not await Repository.binding_of(store):
            raise SetupError(f"{store.url} is not a store: give the one that the backup was made on")
        if not await _claim(redis):
            raise SetupError(
                "Redis already holds a cluster's records, and nothing was changed. Give an empty one; "
                "for the private Redis, move AX_HOME/redis away"
            )
        try:
            await _clear(redis)  # Of a restore that was cut short.
            await _load(backup, redis)
            await Repository.open(store, RedisCatalog(redis), key)
        except Exception as error:
            await _clear(redis)
            await redis.delete(keys.VERSION)
            if isinstance(error, WrongCatalog):
                raise SetupError(f"the backup was not made on the store {store.url}") from None
            raise
    await redis.set(keys.VERSION, backup.head.version)
    return backup.head.name


async def _claim(redis: Redis) -> bool:
    """Mark Redis as being restored, if it is empty or has that mark already."""
    if await redis.get(keys.VERSION) == version.RESTORING:
        return True
    async for _ in redis.scan_iter(keys.ALL_RECORDS, 1000):
        return False
    return bool(await redis.set(keys.VERSION, version.RESTORING, nx=True))


async def _load(backup: Reader, redis: Redis) -> None:
    pipeline, rows = redis.pipeline(transaction=False), 0
    for part in backup:
        if part.key != keys.VERSION.encode():
            for command in _commands(part):
                pipeline.execute_command(*command)
            rows += len(part.rows if isinstance(part, Rows) else part.names)
        if rows >= _ROWS_AT_ONCE:
            await pipeline.execute()
            rows = 0
    await pipeline.execute()


def _commands(part: Rows | Removed) -> list[tuple[str | bytes, ...]]:
    if isinstance(part, Removed):
        return [("DEL", part.key) if part.kind == "string" else (_REMOVALS[part.kind], part.key, *part.names)]
    if part.kind == "stream":
        return [("XADD", part.key, *row) for row in part.rows]
    return [(_COMMANDS[part.kind], part.key, *chain.from_iterable(part.rows))]


async def _clear(redis: Redis) -> None:
    async for found in pages(redis.scan, match=keys.ALL_RECORDS):
        if records := set(found) - {keys.VERSION.encode()}:
            await redis.unlink(*records)
