"""Versioned records of one kind, by atespace and name, in one Redis hash."""

from __future__ import annotations

from typing import Generic, TypeVar, cast

import msgspec
from redis.asyncio import Redis

from substrate.errors import Incompatible, NotFound
from substrate.storage import keys
from substrate.storage.moment import LoggedKey

Record = TypeVar("Record", bound=msgspec.Struct)

VERSION = 1


class Table(Generic[Record]):
    def __init__(self, redis: Redis, kind: str, record: type[Record]) -> None:
        self._redis, self._kind, self._key = redis, kind, keys.TABLES[kind]
        self._write = LoggedKey(redis, self._key).write
        self._decoder = msgspec.msgpack.Decoder(record)

    async def find(self, atespace: str, name: str) -> Record | None:
        stored = await self._redis.hget(self._key, f"{atespace}/{name}")
        return self._decode(cast(bytes, stored)) if stored else None

    async def get(self, atespace: str, name: str) -> Record:
        if (record := await self.find(atespace, name)) is None:
            raise self._missing(atespace, name)
        return record

    async def add(self, atespace: str, name: str, record: Record) -> bool:
        return bool(await self._write("HSETNX", f"{atespace}/{name}", _encode(record)))

    async def put(self, atespace: str, name: str, record: Record) -> None:
        await self._write("HSET", f"{atespace}/{name}", _encode(record))

    async def remove(self, atespace: str, name: str) -> None:
        if not await self._write("HDEL", f"{atespace}/{name}"):
            raise self._missing(atespace, name)

    async def list(self, atespace: str | None) -> list[tuple[str, str, Record]]:
        found = {
            field: stored
            async for field, stored in self._redis.hscan_iter(self._key, f"{atespace or '*'}/*", 1000)
        }
        rows = [(field.decode().partition("/"), stored) for field, stored in sorted(found.items())]
        return [(space, name, self._decode(stored)) for (space, _, name), stored in rows]

    def _decode(self, stored: bytes) -> Record:
        if stored[0] > VERSION:
            raise Incompatible(f"a later release wrote this {self._kind}: upgrade")
        return self._decoder.decode(stored[1:])

    def _missing(self, atespace: str, name: str) -> NotFound:
        return NotFound(f'{self._kind} "{name}" not found in atespace "{atespace}"')


def _encode(record: msgspec.Struct) -> bytes:
    return bytes([VERSION]) + msgspec.msgpack.encode(record)
