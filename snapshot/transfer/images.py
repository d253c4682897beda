"""Images and their layers: opaque files, stored as encrypted parts and an index that is written last."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag

from snapshot.errors import Corrupt
from snapshot.repository import Repository
from snapshot.threads import DISK, TRANSFER, for_each, in_thread

_PART_BYTES = 4 << 20
_NONCE_BYTES, _TAG_BYTES = 12, 16


class _Index(msgspec.Struct, array_like=True):
    content: str
    size: int
    part_bytes: int


class StoredImage:
    FOLDER = "images"

    def __init__(self, repository: Repository, digest: str) -> None:
        self._store, self._keys = repository.store, repository.keys
        self._cipher = self._keys.image_cipher(digest)
        self._index_key = f"{self.FOLDER}/{self._keys.digest(digest.encode()).hex()}"

    @property
    def key(self) -> str:
        """The key of its index."""
        return self._index_key

    @staticmethod
    def key_of(object_key: str) -> str:
        """The `key` of the image that an object in FOLDER belongs to."""
        return object_key.partition(".")[0]

    async def exists(self) -> bool:
        return await in_thread(TRANSFER, self._store.get, self._index_key) is not None

    async def put(self, path: Path) -> None:
        with open(path, "rb") as file:
            # Parts are named by content, so two archives of one image cannot mix.
            hasher = await in_thread(DISK, hashlib.file_digest, file, self._keys.hasher)
            index = _Index(hasher.hexdigest()[:32], file.tell(), _PART_BYTES)

            def send(offset: int) -> None:
                self._put(self._part_key(index, offset), os.pread(file.fileno(), _PART_BYTES, offset))

            await for_each(range(0, index.size, _PART_BYTES), lambda at: in_thread(TRANSFER, send, at))
        await in_thread(TRANSFER, self._put, self._index_key, msgspec.msgpack.encode(index))

    @asynccontextmanager
    async def downloaded(self, scratch: Path) -> AsyncIterator[Path]:
        """The whole archive, as a temporary file in the folder `scratch`."""
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=scratch) as archive:
            await self.download(Path(archive.name))
            yield Path(archive.name)

    async def download(self, path: Path) -> None:
        index = await self._index()
        path.write_bytes(b"")

        def receive(offset: int) -> None:
            with open(path, "r+b") as file:
                file.seek(offset)
                file.write(self._get(self._part_key(index, offset)))

        await for_each(range(0, index.size, index.part_bytes), lambda at: in_thread(TRANSFER, receive, at))

    async def read_if_small(self) -> bytes | None:
        """Its content, or None if that has several parts."""
        index = await self._index()
        if index.size > index.part_bytes:
            return None
        return await in_thread(TRANSFER, self._get, self._part_key(index, 0))

    async def check(self, *, read_data: bool) -> None:
        """Raises Corrupt for the first object that is missing or cut off, or with `read_data` altered."""
        index = await self._index()

        def look(offset: int) -> None:
            key = self._part_key(index, offset)
            last = _NONCE_BYTES + min(index.part_bytes, index.size - offset) + _TAG_BYTES - 1
            if read_data or not self._store.get(key, last, 1):
                self._get(key)

        await for_each(range(0, index.size, index.part_bytes), lambda at: in_thread(TRANSFER, look, at))

    async def _index(self) -> _Index:
        return msgspec.msgpack.decode(await in_thread(TRANSFER, self._get, self._index_key), type=_Index)

    def _part_key(self, index: _Index, offset: int) -> str:
        return f"{self._index_key}.{index.content}.{offset // index.part_bytes}"

    def _put(self, key: str, data: bytes) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        self._store.put(key, nonce + self._cipher.encrypt(nonce, data, key.encode()))

    def _get(self, key: str) -> bytes:
        data = self._store.get(key)
        if data is None:
            raise Corrupt("the image's object is missing", key)
        try:
            return self._cipher.decrypt(data[:_NONCE_BYTES], memoryview(data)[_NONCE_BYTES:], key.encode())
        except (InvalidTag, ValueError) as error:
            raise Corrupt("the image's object is altered or cut off", key) from error
