"""The stored form of traces. No I/O.

A segment is one object in the store, with frames of many traces. A frame is compressed and encrypted on its
own, and holds either lines of one trace or a `Page`. A trace's `Head`, in Redis, leads to all of its frames.
"""

from __future__ import annotations

import hmac
import re
import secrets
from typing import NamedTuple

import msgspec
import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from substrate.errors import Corrupt

FOLDER = "traces"
FRAMES_IN_PAGE = 16
_OBJECT = re.compile(rf"{FOLDER}/([0-9a-f]{{28}})")


class TraceId(NamedTuple):
    atespace: str
    name: str
    owner: str  # The Task's uid, or the actor's id.

    def __str__(self) -> str:
        return "/".join(self)


class Frame(msgspec.Struct, array_like=True, frozen=True):
    segment: bytes
    offset: int
    length: int
    last_seq: int


class Page(msgspec.Struct, array_like=True):
    frames: list[Frame] = []  # Oldest first.
    older: Frame | None = None  # The page before this one.


class Head(msgspec.Struct, array_like=True):
    """Stored by position: add fields only at the end, with defaults."""

    page: Page
    previous: str = ""  # The owner of the trace that had this name before.
    ended: bool = False  # Its Task has finished, or its actor is deleted.
    senders: dict[str, int] = {}  # The last `Line.number` of the peers that sent lines most recently.

    @property
    def last_seq(self) -> int:
        return self.page.frames[-1].last_seq if self.page.frames else 0


def object_key(segment: bytes) -> str:
    return f"{FOLDER}/{segment.hex()}"


def segment_named(key: str) -> bytes | None:
    return bytes.fromhex(found[1]) if (found := _OBJECT.fullmatch(key)) else None


def written_at(segment: bytes) -> float:
    return int.from_bytes(segment[:6]) / 1000


class Segment:
    """Builds one segment. Its name is its time and a random number, so no cipher key is used twice."""

    def __init__(self, key: bytes, now: float) -> None:
        self.name = int(now * 1000).to_bytes(6) + secrets.token_bytes(8)
        self.data = bytearray()
        self._cipher, self._compressor = _cipher(key, self.name), zstandard.ZstdCompressor()

    def append(self, trace: TraceId, head: Head, lines: bytes, last_seq: int) -> None:
        """Add lines to a trace, and update its head. A full page moves from the head to this segment."""
        if len(head.page.frames) >= FRAMES_IN_PAGE:
            head.page = Page([], self._frame(trace, msgspec.msgpack.encode(head.page), head.last_seq))
        head.page.frames.append(self._frame(trace, lines, last_seq))

    def _frame(self, trace: TraceId, content: bytes, last_seq: int) -> Frame:
        offset = len(self.data)
        compressed = self._compressor.compress(content)
        self.data += self._cipher.encrypt(offset.to_bytes(12), compressed, str(trace).encode())
        return Frame(self.name, offset, len(self.data) - offset, last_seq)


def unseal(key: bytes, trace: TraceId, frame: Frame, sealed: bytes | None) -> bytes:
    where = f"{object_key(frame.segment)}, which holds part of the trace of {trace.atespace}/{trace.name},"
    if sealed is None:
        raise Corrupt(f"{where} is missing from the store")
    try:
        plain = _cipher(key, frame.segment).decrypt(frame.offset.to_bytes(12), sealed, str(trace).encode())
    except InvalidTag:
        raise Corrupt(f"{where} is damaged") from None
    return zstandard.decompress(plain)


def _cipher(key: bytes, segment: bytes) -> AESGCM:
    return AESGCM(hmac.digest(key, b"trace segment 1:" + segment, "sha256"))
