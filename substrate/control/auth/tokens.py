"""Tokens other than the administrator's. Redis and the processes that check them hold only their hashes."""

from __future__ import annotations

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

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


Row = tuple[str, str, StoredToken]  # With its atespace and name.


class Tokens:
    def __init__(self, redis: Redis, on_revoked: Callable[[Caller], None]) -> None:
        self._redis, self._table = redis, Table(redis, "token", StoredToken)
        self._on_revoked = on_revoked
        self._known: dict[bytes, tuple[Row, Caller]] = {}
        self._changes = 0
        self._changing = asyncio.Lock()
        # Gets the added tokens and the removed digests, and returns once every peer has them.
        self.tell_peers: Callable[[list[Row], list[bytes]], Awaitable[None]] | None = None

    async def load(self, *, only_removals: bool = False) -> None:
        if await lost_writes.reason(self._redis):
            return  # Revoked tokens may be back in the records.
        async with self._changing:
            seen = None
            while seen != self._changes:  # What is read must not undo a change that came meanwhile.
                seen, rows = self._changes, await self._table.list(None)
            await self._change_everywhere([] if only_removals else rows, self._absent_from(rows))

    def rows(self) -> list[Row]:
        return [row for row, _ in self._known.values()]

    def replace(self, rows: Sequence[Row]) -> None:
        self.change(rows, self._absent_from(rows))

    def change(self, added: Sequence[Row], removed: Sequence[bytes]) -> None:
        """Change this process's copy, and end the open calls of the removed tokens."""
        self._changes += 1
        for row in added:
            self._known.setdefault(row[2].digest, (row, _caller(*row)))
        for digest in removed:
            if known := self._known.pop(digest, None):
                self._on_revoked(known[1])

    def find(self, digest: bytes) -> Caller | None:
        return known[1] if (known := self._known.get(digest)) else None

    def _absent_from(self, rows: Sequence[Row]) -> list[bytes]:
        return list(self._known.keys() - {stored.digest for _, _, stored in rows})

    async def _change_everywhere(self, added: list[Row], removed: list[bytes]) -> None:
        self.change(added, removed)
        if self.tell_peers:
            await self.tell_peers(added, removed)

    def digests(self) -> Iterable[bytes]:
        return self._known.keys()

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
                await self._change_everywhere([], [old.digest])
            if not await self._table.add(atespace, name, stored):
                raise AlreadyExists(f'token "{name}" already exists in atespace "{atespace}"')
            await self._change_everywhere([(atespace, name, stored)], [])
        return _shown(atespace, name, stored, secret)

    async def list(self, atespace: str | None) -> list[pb.Token]:
        return [_shown(*row) for row in await self._table.list(atespace)]

    async def revoke(self, atespace: str, name: str) -> None:
        """Forget it in memory first: if Redis then fails, it is refused, and can be revoked again."""
        async with self._changing:
            digests = [stored.digest for *named, stored in self.rows() if named == [atespace, name]]
            self.change([], digests)
            try:
                await self._table.remove(atespace, name)
            finally:  # Only now, since a peer that starts meanwhile reads the table.
                await self._change_everywhere([], digests)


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
