"""Reads gVisor's kernel objects out of an uncompressed `checkpoint.img`. No I/O.

The file holds a table of Go types, and then numbered objects. A value is its kind and then its content, and
numbers are varints. runsc 20240729 puts a 4-byte length before each text and each byte of a number; current
releases do not.

Parsing a whole image would take longer than runsc takes to write it. So structs are found by searching for
their first bytes, and a field is parsed only when it is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from mmap import mmap
from typing import NamedTuple

KERNEL = "pkg/sentry/kernel.Kernel"  # The first type in the table.
# What reading raises at bytes that only look like a struct. An actor's own data can.
MALFORMED = (ValueError, LookupError, RecursionError)

Kind = IntEnum(
    "Kind",
    "BOOL INT UINT FLOAT32 FLOAT64 NIL REF STRING SLICE ARRAY MAP STRUCT NO_FIELDS FIELDS INTERFACE "
    "COMPLEX64 COMPLEX128 TYPE",
    start=0,
)
TypeSpec = IntEnum("TypeSpec", "ID POINTER ARRAY SLICE MAP NIL", start=0)
# Plain numbers for the inner loop, where looking up an enum's member costs as much as the parsing.
_LAST_NUMBER, _NIL, _REF, _STRUCT, _NO_FIELDS, _FIELDS = map(
    int, (Kind.FLOAT64, Kind.NIL, Kind.REF, Kind.STRUCT, Kind.NO_FIELDS, Kind.FIELDS)
)


class Edit(NamedTuple):
    """Replaces the image's bytes from `start` to `end` with `data`. Nothing in an image refers to offsets."""

    start: int
    end: int
    data: bytes


def edited(image: bytes | mmap, edits: Iterable[Edit]) -> Iterator[bytes]:
    """The new image, in pieces. The edits must not overlap."""
    at = 0
    for edit in sorted(edits):
        yield image[at : edit.start]
        yield edit.data
        at = edit.end
    yield image[at:]


@dataclass(frozen=True)
class Encoding:
    prefix: int  # The size of the length before each write.

    def numbers(self, *values: int) -> bytes:
        digits = bytearray()
        for value in values:
            while value >= 0x80:
                digits.append(value & 0x7F | 0x80)
                value >>= 7
            digits.append(value)
        chunks = bytearray(self.chunk(b"\0") * len(digits))
        chunks[self.prefix :: self.prefix + 1] = digits
        return bytes(chunks)

    def text(self, text: str) -> bytes:
        return self.numbers(len(data := text.encode())) + self.chunk(data)

    def chunk(self, data: bytes) -> bytes:
        return len(data).to_bytes(self.prefix, "big") + data if self.prefix else data


CHUNKED, PLAIN = Encoding(4), Encoding(0)


class KernelImage:
    """The objects in a `checkpoint.img`, by type. An image in an unknown format has no structs."""

    def __init__(self, data: bytes | mmap) -> None:
        self.data, self.encoding = data, PLAIN
        self.type_ids: dict[str, int] = {}
        self._field_lists: dict[int, int] = {}  # Where each type's names of fields are.
        self._fields: dict[int, dict[str, int]] = {}
        self._found: dict[str, list[Value]] = {}  # Several checks look at the same structs.
        self._types_at = self.objects_at = 0
        if (name_at := data.find(KERNEL.encode())) > 0:
            self.encoding = CHUNKED if data[name_at - 2] == 0 else PLAIN
            self._types_at = (
                name_at - len(self.encoding.numbers(Kind.TYPE, len(KERNEL))) - self.encoding.prefix
            )
            self._read_types()

    def fields(self, type_name: str) -> dict[str, int]:
        """Each saved field's position. Empty if the image has nothing of that type."""
        return self.fields_by_id(self.type_ids[type_name]) if type_name in self.type_ids else {}

    def fields_by_id(self, type_id: int) -> dict[str, int]:
        if type_id not in self._fields:
            cursor = _Cursor(self, self._field_lists[type_id])
            self._fields[type_id] = {cursor.text().decode(): index for index in range(cursor.number())}
        return self._fields[type_id]

    def structs(self, type_name: str) -> Iterator[Value]:
        """The structs of a type that has at least two fields. Reading one can raise any of `MALFORMED`.

        Those that are elements of an array or a map are left out, but for the first of each.
        """
        if fields := self.fields(type_name):
            opening = self.encoding.numbers(Kind.STRUCT, self.type_ids[type_name], Kind.FIELDS, len(fields))
            at = self.objects_at
            while (at := self.data.find(opening, at)) >= 0:
                yield _Cursor(self, at).value()
                at += len(opening)

    def matching(self, type_name: str, test: Callable[[Value], object]) -> Iterator[Value]:
        """The structs that pass `test`. It must read each field used later, to weed out false matches."""
        if type_name not in self._found:
            self._found[type_name] = list(self.structs(type_name))
        for struct in self._found[type_name]:
            with suppress(*MALFORMED):
                if test(struct):
                    yield struct

    def entries(self, field: Value) -> Iterator[tuple[Value, Value]]:
        """The keys and values of the map in a struct's field. Only that field may refer to the map."""
        if not field.target:
            return
        opening = self.encoding.numbers(Kind.UINT, field.target, Kind.MAP)
        if (at := self.data.find(opening, field.at)) < 0:
            raise ValueError("a map is missing")
        yield from _Cursor(self, at + len(opening)).entries()

    def objects(self) -> Iterator[tuple[int, int, Value]]:
        """Each object's id, offset and value, from the kernel on. To go through all is slow."""
        cursor = _Cursor(self, self.objects_at)
        while (at := cursor.at) < len(self.data):
            _, id, value = cursor.number(), cursor.number(), cursor.value()
            yield id, at, value
            cursor.skip(value.kind)

    def count_one_more_object(self) -> Edit:
        """An edit that adds one to the object count, which precedes the table with its top bit set."""
        start = self._types_at - len(self.encoding.numbers(1 << 63))
        return Edit(start, self._types_at, self.encoding.numbers(_Cursor(self, start).number() + 1))

    def _read_types(self) -> None:
        data, cursor, prefix = self.data, _Cursor(self, self._types_at), self.encoding.prefix
        overhead = 2 * prefix + 1
        while cursor.at < len(data) and cursor.number() == Kind.TYPE:
            type_id = self.type_ids[cursor.text().decode()] = len(self._field_lists) + 1
            self._field_lists[type_id] = cursor.at
            count, at = cursor.number(), cursor.at
            for _ in range(count):
                at += overhead + data[at + prefix]  # A field's name is under 128 bytes.
            self.objects_at = cursor.at = at


class Value:
    """One encoded value in the image, whose content begins at offset `at`."""

    def __init__(self, image: KernelImage, kind: int, at: int) -> None:
        self._image, self.kind, self.at = image, kind, at
        self._fields: list[Value] = []

    def __getitem__(self, name: str) -> Value:
        """A struct's field."""
        cursor = self._open(Kind.STRUCT)
        names, fields = self._image.fields_by_id(cursor.number()), self._fields
        if not fields:
            if len(names) > 1 and (cursor.number(), cursor.number()) != (_FIELDS, len(names)):
                raise ValueError("a struct does not match its type")
            fields.append(cursor.value())
        cursor.at = fields[-1].at
        while len(fields) <= names[name]:
            cursor.skip(fields[-1].kind)
            fields.append(cursor.value())
        return fields[names[name]]

    @property
    def number(self) -> int:
        """The value of a bool or an integer. runsc writes a zero as nil."""
        if self.kind == _NIL:
            return 0
        value = self._open(Kind.BOOL, Kind.INT, Kind.UINT).number()
        return (value >> 1) ^ -(value & 1) if self.kind == Kind.INT else value

    @property
    def octets(self) -> bytes:
        """The content of an array of bytes."""
        cursor = self._open(Kind.ARRAY)
        count, _kind = cursor.number(), cursor.number()
        return bytes(cursor.number() for _ in range(count))

    @property
    def target(self) -> int:
        """The id of the object that a pointer leads to or into, or 0."""
        return 0 if self.kind == _NIL else self._open(Kind.REF).number()

    @property
    def object_id(self) -> int:
        """The id of a struct that is an object of its own, and not a part of one."""
        data, step = self._image.data, self._image.encoding.prefix + 1
        at = self.at - 2 * step
        while data[at - 1] >= 0x80:
            at -= step
        return _Cursor(self._image, at - step).value()._open(Kind.UINT).number()

    def replaced(self, *numbers: int) -> Edit:
        """An edit that gives a struct's field another kind and content."""
        cursor, encoding = _Cursor(self._image, self.at), self._image.encoding
        cursor.skip(self.kind)
        return Edit(self.at - len(encoding.numbers(self.kind)), cursor.at, encoding.numbers(*numbers))

    def _open(self, *kinds: int) -> _Cursor:
        if self.kind not in kinds:
            raise ValueError(f"a value of kind {self.kind} is out of place")
        return _Cursor(self._image, self.at)


class _Cursor:
    def __init__(self, image: KernelImage, at: int) -> None:
        self._image, self._data, self._prefix, self.at = image, image.data, image.encoding.prefix, at

    def number(self) -> int:
        at = self.at + self._prefix
        self.at = at + 1
        if (byte := self._data[at]) < 0x80:
            return byte
        value = byte & 0x7F
        for shift in range(7, 64, 7):
            at += self._prefix + 1
            value |= ((byte := self._data[at]) & 0x7F) << shift
            if byte < 0x80:
                self.at = at + 1
                return value
        raise ValueError("a number has over 64 bits")

    def text(self, size: int | None = None) -> bytes:
        size = self.number() if size is None else size
        start = self.at + self._prefix
        if start + size > len(self._data):
            raise ValueError("a text runs past the end")
        self.at = start + size
        return self._data[start : self.at]

    def value(self) -> Value:
        """The next value. Only its kind is read here, and its content on demand."""
        return Value(self._image, self.number(), self.at)

    def entries(self) -> Iterator[tuple[Value, Value]]:
        kinds = [0, 0]
        for index in range(self.number()):
            start, pair = self.at, []
            for side in (0, 1):
                kinds[side] = kinds[side] if index else self.number()  # The first entry's stand for all.
                pair.append(Value(self._image, kinds[side], self.at))
                self.skip(kinds[side])
            if index and self.at == start:
                raise ValueError("a map has empty entries")
            yield pair[0], pair[1]

    def skip(self, kind: int) -> None:
        if kind <= _LAST_NUMBER:
            self.number()
        elif kind in (_NIL, _NO_FIELDS):
            pass
        elif kind == _STRUCT:
            self.number()
            self.skip(self.number())
        elif kind == _FIELDS:
            for _ in range(self.number()):
                if (kind := self.number()) != _NIL:
                    self.skip(kind)
        elif kind == _REF:
            self._skip_reference()
        else:
            self._skip_rare(kind)

    def _skip_rare(self, kind: int) -> None:
        """Skip a value of an uncommon kind. Complex numbers are left out: gVisor's kernel has none."""
        match kind:
            case Kind.STRING:
                self.text()
            case Kind.SLICE:
                _length, _capacity = self.number(), self.number()
                self._skip_reference()
            case Kind.ARRAY:  # The first element's kind stands for all.
                if (count := self.number()) and (kind := self.number()) not in (_NIL, _NO_FIELDS):
                    for _ in range(count):
                        self.skip(kind)
            case Kind.MAP:
                for _ in self.entries():
                    pass
            case Kind.INTERFACE:
                self._skip_type()
                self.skip(self.number())
            case _:
                raise ValueError(f"a value of kind {kind} is out of place")

    def _skip_reference(self) -> None:
        _, steps = self.number(), self.number()
        for _ in range(steps):
            if (step := self.number()) & 1:  # A negative number: the length of a field's name.
                self.text((step >> 1) + 1)
        if steps:
            self._skip_type()

    def _skip_type(self) -> None:
        spec = self.number()
        if spec in (TypeSpec.ID, TypeSpec.ARRAY):
            self.number()
        if spec == TypeSpec.MAP:
            self._skip_type()
        if spec not in (TypeSpec.ID, TypeSpec.NIL):
            self._skip_type()
