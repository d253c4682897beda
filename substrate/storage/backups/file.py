"""A backup's file: entries that are compressed and encrypted one by one, and cannot be cut off unnoticed."""

from __future__ import annotations

import hmac
import os
from collections.abc import Iterator
from typing import BinaryIO, Literal

import msgspec
import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from substrate.errors import Corrupt, Incompatible, InvalidArgument, SetupError

MAGIC, FORMAT = b"AXBACKUP", 2
SALT_BYTES = 16


class Head(msgspec.Struct, tag=True):
    name: str
    version: int  # Of the records.


class Rows(msgspec.Struct, tag=True):
    """Part of one key's content. Each row holds the words that follow the key in the command that adds it."""

    key: bytes
    kind: Literal["string", "hash", "set", "zset", "stream"]
    rows: list[list[bytes]]


class Removed(msgspec.Struct, tag=True):
    """Items that earlier entries may have added, and that do not belong. A string's has an empty name."""

    key: bytes
    kind: Literal["string", "hash", "set", "zset"]
    names: list[bytes]


class End(msgspec.Struct, tag=True):
    pass


Entry = Head | Rows | Removed | End
_DECODER = msgspec.msgpack.Decoder(Entry)


class Writer:
    def __init__(self, key: bytes) -> None:
        self.opening = MAGIC + bytes([FORMAT]) + os.urandom(SALT_BYTES)
        self._cipher, self._count = _cipher(key, self.opening), 0

    def entry(self, entry: Entry) -> bytes:
        plain = zstandard.compress(msgspec.msgpack.encode(entry))
        sealed = self._cipher.encrypt(self._count.to_bytes(12, "little"), plain, None)
        self._count += 1
        return len(sealed).to_bytes(4, "little") + sealed


class Reader:
    def __init__(self, file: BinaryIO, key: bytes) -> None:
        opening = file.read(len(MAGIC) + 1 + SALT_BYTES)
        if not opening.startswith(MAGIC) or opening == MAGIC:
            raise InvalidArgument("the file was not written by `ax backup`")
        if (found := opening[len(MAGIC)]) > FORMAT:
            raise Incompatible(
                f"the backup has format {found}, and this release reads up to {FORMAT}: upgrade"
            )
        self._file, self._cipher, self._count = file, _cipher(key, opening), 0
        head = self._next()
        assert isinstance(head, Head)
        self.head = head

    def __iter__(self) -> Iterator[Rows | Removed]:
        while isinstance(entry := self._next(), Rows | Removed):
            yield entry

    def _next(self) -> Entry:
        length = int.from_bytes(self._file.read(4), "little")
        if not length or len(sealed := self._file.read(length)) < length:
            raise Corrupt("the backup is cut off or damaged")
        try:
            plain = self._cipher.decrypt(self._count.to_bytes(12, "little"), sealed, None)
        except InvalidTag:
            if self._count:
                raise Corrupt("the backup is damaged") from None
            raise SetupError("the backup was made with another encryption key, or is damaged") from None
        self._count += 1
        entry: Entry = _DECODER.decode(zstandard.decompress(plain))
        return entry


def _cipher(key: bytes, opening: bytes) -> AESGCM:
    return AESGCM(hmac.digest(key, opening, "sha256"))
