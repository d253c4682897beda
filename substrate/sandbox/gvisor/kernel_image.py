"""Reads the states of TCP sockets out of the `checkpoint.img` that runsc 20240729 writes. No I/O.

The file holds a table of Go types and then objects. Numbers are varints, and every byte of one is a chunk of
its own, behind a 4-byte length.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from mmap import mmap

SYN_SENT, SYN_RECV = 2, 3
ENDPOINT = b"pkg/tcpip/transport/tcp.Endpoint"
_LENGTH_BYTES = 4

Kind = IntEnum(
    "Kind",
    "BOOL INT UINT FLOAT32 FLOAT64 NIL REF STRING SLICE ARRAY MAP STRUCT NO_FIELDS FIELDS INTERFACE "
    "COMPLEX64 COMPLEX128 TYPE",
    start=0,
)
_Spec = IntEnum("_Spec", "ID POINTER ARRAY SLICE MAP NIL", start=0)


def tcp_states(image: bytes | mmap) -> Iterator[int]:
    """One for each socket, also for those that no process holds."""
    name_at = image.find(numbers(Kind.TYPE, len(ENDPOINT)) + chunk(ENDPOINT))
    if name_at < 0:
        return
    type_id, fields = _describe(image, name_at)
    opening, before_state = numbers(Kind.STRUCT, type_id, Kind.FIELDS, len(fields)), fields.index(b"state")
    cursor = _Cursor(image, name_at)
    while (found := image.find(opening, cursor.at)) >= 0:
        cursor.at = found + len(opening)
        with suppress(ValueError, IndexError, RecursionError):  # An actor's data can look like an opening.
            for _ in range(before_state):
                cursor.skip(cursor.number())
            if cursor.number() == Kind.UINT:
                yield cursor.number()


def _describe(image: bytes | mmap, name_at: int) -> tuple[int, list[bytes]]:
    """The id and the fields of the type whose entry is at `name_at`. Ids count from the table's start."""
    header_end = numbers(1 << 63)[-4 * (_LENGTH_BYTES + 1) :]
    cursor, type_id = _Cursor(image, image.rfind(header_end, 0, name_at) + len(header_end)), 0
    fields: list[bytes] = []
    while cursor.at <= name_at:
        _kind, _name = cursor.number(), cursor.text()
        type_id, fields = type_id + 1, [cursor.text() for _ in range(cursor.number())]
    return type_id, fields


class _Cursor:
    def __init__(self, image: bytes | mmap, at: int) -> None:
        self._image, self.at = image, at

    def number(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._image[self.at + _LENGTH_BYTES]
            self.at += _LENGTH_BYTES + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number has over 64 bits")

    def text(self, size: int | None = None) -> bytes:
        size = self.number() if size is None else size
        start = self.at + _LENGTH_BYTES
        if start + size > len(self._image):
            raise ValueError("a text runs past the end")
        self.at = start + size
        return self._image[start : self.at]

    def skip(self, kind: int) -> None:
        """Only the kinds that stand before a socket's state."""
        match kind:
            case Kind.NIL | Kind.NO_FIELDS:
                pass
            case Kind.BOOL | Kind.INT | Kind.UINT:
                self.number()
            case Kind.STRING:
                self.text()
            case Kind.REF:
                self._skip_reference()
            case Kind.ARRAY:
                self._skip_elements(self.number())
            case Kind.STRUCT:
                self.number()
                self.skip(self.number())
            case Kind.FIELDS:
                for _ in range(self.number()):
                    self.skip(self.number())
            case Kind.INTERFACE:
                self._skip_type()
                self.skip(self.number())
            case _:
                raise ValueError(f"an object of kind {kind} is out of place")

    def _skip_elements(self, count: int) -> None:
        """The first one's kind stands for all."""
        if count and (kind := self.number()) not in (Kind.NIL, Kind.NO_FIELDS):
            for _ in range(count):
                self.skip(kind)

    def _skip_reference(self) -> None:
        _, steps = self.number(), self.number()
        for _ in range(steps):
            if (step := self.number()) & 1:  # A negative number: the length of a field's name.
                self.text((step >> 1) + 1)
        if steps:
            self._skip_type()

    def _skip_type(self) -> None:
        spec = self.number()
        if spec in (_Spec.ID, _Spec.ARRAY):
            self.number()
        if spec == _Spec.MAP:
            self._skip_type()
        if spec not in (_Spec.ID, _Spec.NIL):
            self._skip_type()


def chunk(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "big") + data


def numbers(*values: int) -> bytes:
    digits = bytearray()
    for value in values:
        while value >= 0x80:
            digits.append(value & 0x7F | 0x80)
            value >>= 7
        digits.append(value)
    return b"".join(chunk(bytes([digit])) for digit in digits)
