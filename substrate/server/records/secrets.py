"""Secrets, encrypted in Redis. Their values go only into sandboxes' environments and outgoing requests."""

from __future__ import annotations

import hmac
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from redis.asyncio import Redis

from substrate.errors import AlreadyExists, Corrupt, InvalidArgument, NotFound
from substrate.proto import control_pb2 as pb
from substrate.server.records.table import Table

MAX_SECRET_BYTES = 1 << 20
NONCE_BYTES = 12
_KEY = re.compile(r"[-._a-zA-Z0-9]{1,253}")


class SealedSecret(msgspec.Struct):
    keys: list[str]
    sealed: bytes
    created_at: float
    updated_at: float


class Secrets:
    def __init__(self, redis: Redis, key: bytes) -> None:
        self._table = Table(redis, "secret", SealedSecret)
        self._cipher = AESGCM(hmac.digest(key, b"secrets", "sha256"))

    async def put(
        self, atespace: str, name: str, data: Mapping[str, bytes], *, replace: bool
    ) -> pb.SecretInfo:
        for key in data:
            if not _KEY.fullmatch(key):
                raise InvalidArgument("a secret's keys are made of letters, digits, '-', '_' and '.'")
        if sum(len(key) + len(value) for key, value in data.items()) > MAX_SECRET_BYTES:
            raise InvalidArgument("the secret is over the limit of 1 MiB")
        nonce, now = os.urandom(NONCE_BYTES), time.time()
        sealed = nonce + self._cipher.encrypt(
            nonce, msgspec.msgpack.encode(dict(data)), f"{atespace}/{name}".encode()
        )
        earlier = await self._table.find(atespace, name)
        if replace and earlier:
            with suppress(Corrupt):  # Replacing is how a damaged one is mended.
                if self._unseal(atespace, name, earlier.sealed) == dict(data):
                    return _info(atespace, name, earlier)
        record = SealedSecret(sorted(data), sealed, earlier.created_at if earlier else now, now)
        if replace:
            await self._table.put(atespace, name, record)
        elif not await self._table.add(atespace, name, record):
            raise AlreadyExists(f'secret "{name}" already exists in atespace "{atespace}"')
        return _info(atespace, name, record)

    async def info(self, atespace: str, name: str) -> pb.SecretInfo:
        return _info(atespace, name, await self._table.get(atespace, name))

    async def list(self, atespace: str | None) -> list[pb.SecretInfo]:
        return [_info(*row) for row in await self._table.list(atespace)]

    async def delete(self, atespace: str, name: str) -> None:
        await self._table.remove(atespace, name)

    async def text(self, atespace: str, source: pb.SecretKey) -> str:
        sealed = (await self._table.get(atespace, source.name)).sealed
        try:
            return self._unseal(atespace, source.name, sealed)[source.key].decode()
        except KeyError:
            raise NotFound(f'secret "{source.name}" has no key "{source.key}"') from None
        except UnicodeDecodeError:
            raise InvalidArgument(f'key "{source.key}" of secret "{source.name}" is not UTF-8 text') from None

    def _unseal(self, atespace: str, name: str, sealed: bytes) -> dict[str, bytes]:
        try:
            plain = self._cipher.decrypt(
                sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], f"{atespace}/{name}".encode()
            )
        except InvalidTag:
            raise Corrupt(f'secret "{name}" is damaged, or was stored under another key') from None
        return msgspec.msgpack.decode(plain, type=dict[str, bytes])


def _info(atespace: str, name: str, record: SealedSecret) -> pb.SecretInfo:
    return pb.SecretInfo(
        atespace=atespace,
        name=name,
        keys=record.keys,
        created_at=record.created_at,
        updated_at=record.updated_at,
    )
