"""Tokens other than the administrator's. Redis holds only their hashes, and the leader's memory too."""

from __future__ import annotations

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Iterable, Sequence

import msgspec
from redis.asyncio import Redis

from substrate.control.auth.tenancy import Caller, image_patterns
from substrate.errors import AlreadyExists
from substrate.model.token_hashes import digest_of
from substrate.proto import control_pb2 as pb
from substrate.storage import lost_writes
from substrate.storage.table import Table

PREFIX = "axt_"  # So that a scanner can find one that has leaked.


class StoredToken(msgspec.Struct):
    digest: bytes
    images: tuple[str, ...]
    created_at: float
    expires_at: float | None = None


class Tokens:
    def __init__(self, redis: Redis, on_revoked: Callable[[Caller], None]) -> None:
        self._redis, self._table = redis, Table(redis, "token", StoredToken)
        self._on_revoked = on_revoked
        self._callers: dict[bytes, Caller] = {}
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        if await lost_writes.reason(self._redis):
            return  # Revoked tokens may be back in the records.
        self._callers = {
            stored.digest: _caller(atespace, name, stored)
            for atespace, name, stored in await self._table.list(None)
        }

    def find(self, digest: bytes) -> Caller | None:
        return self._callers.get(digest)

    def digests(self) -> Iterable[bytes]:
        return self._callers.keys()

    async def create(
        self, atespace: str, name: str, images: Sequence[str], ttl: float | None = None
    ) -> pb.Token:
        """Make a token. It may take the name of one that has expired."""
        secret = PREFIX + secrets.token_urlsafe(32)
        now = time.time()
        stored = StoredToken(digest_of(secret), image_patterns(images), now, now + ttl if ttl else None)
        async with self._changing:
            if (old := await self._table.find(atespace, name)) and (old.expires_at or math.inf) <= now:
                await self._table.remove(atespace, name)
                if expired := self._callers.pop(old.digest, None):
                    self._on_revoked(expired)
            if not await self._table.add(atespace, name, stored):
                raise AlreadyExists(f'token "{name}" already exists in atespace "{atespace}"')
            self._callers[stored.digest] = _caller(atespace, name, stored)
        return _shown(atespace, name, stored, secret)

    async def list(self, atespace: str | None) -> list[pb.Token]:
        return [_shown(*row) for row in await self._table.list(atespace)]

    async def revoke(self, atespace: str, name: str) -> None:
        """Forget it in memory first: if Redis then fails, it is refused, and can be revoked again."""
        async with self._changing:
            for digest, caller in tuple(self._callers.items()):
                if (caller.atespace, caller.name) == (atespace, name):
                    self._on_revoked(self._callers.pop(digest))
            await self._table.remove(atespace, name)


def _caller(atespace: str, name: str, stored: StoredToken) -> Caller:
    return Caller(name, atespace, stored.images, expires_at=stored.expires_at, digest=stored.digest)


def _shown(atespace: str, name: str, stored: StoredToken, secret: str = "") -> pb.Token:
    return pb.Token(
        atespace=atespace,
        name=name,
        images=stored.images,
        created_at=stored.created_at,
        expires_at=stored.expires_at or 0,
        secret=secret,
    )
