"""Secrets, encrypted in Redis or mounted as files.

Their values go only into sandboxes' environments and outgoing requests.
"""

from __future__ import annotations

import hmac
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from redis.asyncio import Redis

from substrate.errors import AlreadyExists, Corrupt, InvalidArgument, NotFound, PermissionDenied
from substrate.proto import control_pb2 as pb
from substrate.storage.table import Table

MAX_SECRET_BYTES = 1 << 20
NONCE_BYTES = 12
_KEY = re.compile(r"[-._a-zA-Z0-9]{1,253}")


class SealedSecret(msgspec.Struct):
    keys: list[str]
    sealed: bytes
    created_at: float
    updated_at: float


class MountedSecrets:
    """Files at FOLDER/ATESPACE/NAME/KEY. They are read at each use, since Kubernetes replaces them."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder) if folder else None

    def files(self, atespace: str, name: str) -> dict[str, Path]:
        if not (self._folder and _is_plain(atespace) and _is_plain(name)):
            return {}
        found = (self._folder / atespace / name).glob("*")
        return {file.name: file for file in found if _is_plain(file.name) and file.is_file()}

    def info(self, atespace: str, name: str) -> pb.SecretInfo | None:
        if not (files := self.files(atespace, name)):
            return None
        changed = max(file.stat().st_mtime for file in files.values())
        return _info(atespace, name, SealedSecret(sorted(files), b"", changed, changed))

    def list(self, atespace: str | None) -> list[pb.SecretInfo]:
        folders = self._folder.glob(f"{atespace or '*'}/*") if self._folder else ()
        return [info for folder in folders if (info := self.info(folder.parent.name, folder.name))]


class Secrets:
    def __init__(self, redis: Redis, key: bytes, mounted: str = "") -> None:
        self._mounted = MountedSecrets(mounted)
        self._table = Table(redis, "secret", SealedSecret)
        self._fingerprint_key = hmac.digest(key, b"secret fingerprints", "sha256")
        self._cipher = AESGCM(hmac.digest(key, b"secrets", "sha256"))

    async def put(
        self, atespace: str, name: str, data: Mapping[str, bytes], *, replace: bool
    ) -> pb.SecretInfo:
        self._require_unmounted(atespace, name)
        for key in data:
            if not _KEY.fullmatch(key):
                raise InvalidArgument("a secret's keys are made of letters, digits, '-', '_' and '.'")
        if sum(len(key) + len(value) for key, value in data.items()) > MAX_SECRET_BYTES:
            raise InvalidArgument("the secret is over the limit of 1 MiB")
        now = time.time()
        earlier = await self._table.find(atespace, name)
        if replace and earlier:
            with suppress(Corrupt):  # Replacing is how a damaged one is mended.
                if self._unseal(atespace, name, earlier.sealed) == dict(data):
                    return _info(atespace, name, earlier)
        nonce, plain = os.urandom(NONCE_BYTES), msgspec.msgpack.encode(dict(data))
        sealed = nonce + self._cipher.encrypt(nonce, plain, f"{atespace}/{name}".encode())
        record = SealedSecret(sorted(data), sealed, earlier.created_at if earlier else now, now)
        if replace:
            await self._table.put(atespace, name, record)
        elif not await self._table.add(atespace, name, record):
            raise AlreadyExists(f'secret "{name}" already exists in atespace "{atespace}"')
        return _info(atespace, name, record)

    async def info(self, atespace: str, name: str) -> pb.SecretInfo:
        mounted = self._mounted.info(atespace, name)
        return mounted or _info(atespace, name, await self._table.get(atespace, name))

    async def list(self, atespace: str | None) -> list[pb.SecretInfo]:
        stored = [_info(*row) for row in await self._table.list(atespace)]
        found = {(each.atespace, each.name): each for each in (*stored, *self._mounted.list(atespace))}
        return [found[name] for name in sorted(found)]

    async def delete(self, atespace: str, name: str) -> None:
        self._require_unmounted(atespace, name)
        await self._table.remove(atespace, name)

    async def text(self, atespace: str, source: pb.SecretKey) -> str:
        try:
            if files := self._mounted.files(atespace, source.name):
                return files[source.key].read_bytes().decode()
            sealed = (await self._table.get(atespace, source.name)).sealed
            return self._unseal(atespace, source.name, sealed)[source.key].decode()
        except KeyError:
            raise NotFound(f'secret "{source.name}" has no key "{source.key}"') from None
        except UnicodeDecodeError:
            raise InvalidArgument(f'key "{source.key}" of secret "{source.name}" is not UTF-8 text') from None

    async def fingerprint(self, atespace: str, sources: Mapping[str, pb.SecretKey]) -> bytes:
        """A digest that changes when one of the values does, and reveals none of them."""
        values = [await self.text(atespace, sources[name]) for name in sorted(sources)]
        return hmac.digest(self._fingerprint_key, msgspec.msgpack.encode(values), "sha256") if values else b""

    def _require_unmounted(self, atespace: str, name: str) -> None:
        if self._mounted.files(atespace, name):
            raise PermissionDenied(f'secret "{name}" is mounted: change it where it comes from')

    def _unseal(self, atespace: str, name: str, sealed: bytes) -> dict[str, bytes]:
        nonce, encrypted = sealed[:NONCE_BYTES], sealed[NONCE_BYTES:]
        try:
            plain = self._cipher.decrypt(nonce, encrypted, f"{atespace}/{name}".encode())
        except InvalidTag:
            raise Corrupt(f'secret "{name}" is damaged, or was stored under another key') from None
        return msgspec.msgpack.decode(plain, type=dict[str, bytes])


def _is_plain(name: str) -> bool:
    """Whether a name is an ordinary one. Kubernetes's own entries start with two dots."""
    return bool(_KEY.fullmatch(name)) and name != "." and not name.startswith("..")


def _info(atespace: str, name: str, record: SealedSecret) -> pb.SecretInfo:
    return pb.SecretInfo(
        atespace=atespace,
        name=name,
        keys=record.keys,
        created_at=record.created_at,
        updated_at=record.updated_at,
    )
