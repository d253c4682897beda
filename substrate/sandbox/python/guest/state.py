"""An actor's stored state: a pickle, and large buffers on pages of their own. See docs/python-actors.md."""

from __future__ import annotations

import enum
import io
import os
import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from blake3 import blake3

from substrate.client import pickling

MAGIC, VERSION = b"AXPY", 1
HEADER = struct.Struct("<4sII")  # magic, version, number of parts; then each part's size
PAGE = 4096
MAX_DEPTH = 12

_CONSTANTS = (type, FunctionType, BuiltinFunctionType, ModuleType, str, bytes, int, float, type(None))
_MISSING = object()

Parts = list[list[memoryview]]  # The pickle, then its buffers. In pieces, which spares copies.


class NewerState(Exception):
    pass


def definition(index: int) -> Any:
    """Stands for a part of the actor's code in stored pickles. `_Unpickler` has the real one."""
    raise NotImplementedError


_DEFINITION = "substrate.sandbox.python.guest.state", "definition"


class Code:
    """What `pickling.load_code` gave. State refers to the definitions by position, and holds no copy."""

    def __init__(self, cls: type, definitions: Sequence[Any]) -> None:
        self.cls, self.definitions = cls, definitions
        self.positions = {id(each): index for index, each in enumerate(definitions)}
        functions = [each for each in definitions if isinstance(each, FunctionType)]
        self.owners = {id(each.__globals__): each for each in functions}  # Of each set of global variables.
        # Stored state counts on this order.
        scopes = [each.__globals__ if isinstance(each, FunctionType) else each for each in definitions]
        self._scopes = [
            (scope, dict(_content(scope)))
            for scope in {id(scope): scope for scope in scopes}.values()
            if isinstance(scope, dict | ModuleType | type) and not isinstance(scope, enum.EnumMeta)
        ] + [(each, dict(_content(each))) for each in functions]

    def variables(self) -> dict[int, dict[str, Any]]:
        """What modules, classes and functions hold that can differ from what they came with."""
        found = {}
        for index, (scope, initial) in enumerate(self._scopes):
            if variables := {
                name: value
                for name, value in _content(scope).items()
                if not name.startswith(("__", "_abc_"))
                and not (value is initial.get(name, _MISSING) and _is_constant(value))
            }:
                found[index] = variables
        return found

    def set_variables(self, variables: dict[int, dict[str, Any]]) -> None:
        for index, values in variables.items():
            scope = self._scopes[index][0]
            for name, value in values.items():
                _assign(scope, name, value)


def _content(scope: Any) -> Mapping[str, Any]:
    if not isinstance(scope, FunctionType):
        return scope if isinstance(scope, dict) else vars(scope)
    content = vars(scope) | {".__defaults__": scope.__defaults__, ".__kwdefaults__": scope.__kwdefaults__}
    for index, cell in enumerate(scope.__closure__ or ()):
        with suppress(ValueError):  # It is empty.
            content[str(index)] = cell.cell_contents
    return content


def _assign(scope: Any, name: str, value: object) -> None:
    if isinstance(scope, dict):
        scope[name] = value
    elif isinstance(scope, FunctionType) and scope.__closure__ and name.isdigit():
        scope.__closure__[int(name)].cell_contents = value
    else:
        setattr(scope, name.removeprefix("."), value)


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANTS) or hasattr(type(value), "__get__")


class _Pickler(pickling.Pickler):
    code: Code

    def reducer_override(self, value: Any) -> Any:
        if (position := self.code.positions.get(id(value))) is not None:
            return definition, (position,)
        reduced = NotImplemented if value is definition else super().reducer_override(value)
        # A function that was made as the actor ran goes on sharing the variables of the code that made it.
        owner = isinstance(value, FunctionType) and self.code.owners.get(id(value.__globals__))
        if owner and pickling.is_by_value(reduced):
            return pickling.with_globals(reduced, pickling.Later(getattr, owner, "__globals__"))
        return reduced


class _Unpickler(pickle.Unpickler):
    definitions: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == _DEFINITION:
            return self.definitions.__getitem__
        return super().find_class(module, name)


def dump(value: object, code: Code) -> Parts:
    buffers: Parts = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= PAGE:
            buffers.append([raw])
        return raw.nbytes < PAGE

    pieces: list[Any] = []
    pickler = _Pickler(SimpleNamespace(write=pieces.append), pickling.PROTOCOL, buffer_callback=stays_inside)
    pickler.code = code
    pickler.dump(value)
    return [[memoryview(piece) for piece in pieces], *buffers]


def load(parts: list[bytes | bytearray], code: Code) -> Any:
    unpickler = _Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    unpickler.definitions = code.definitions
    return unpickler.load()


def digest(parts: Parts) -> bytes:
    hasher = blake3()
    for part in parts:
        hasher.update(b"%d " % sum(map(len, part)))
        for piece in part:
            hasher.update(piece)
    return hasher.digest()


def write(parts: Parts, file: int) -> None:
    sizes = [sum(map(len, part)) for part in parts]
    os.pwrite(file, HEADER.pack(MAGIC, VERSION, len(parts)) + struct.pack(f"<{len(parts)}Q", *sizes), 0)
    for part, offset in zip(parts, _offsets(sizes), strict=True):
        for piece in part:
            while piece:
                written = os.pwrite(file, piece, offset)
                piece, offset = piece[written:], offset + written


def read(file: int) -> list[bytes | bytearray]:
    magic, version, count = HEADER.unpack(os.pread(file, HEADER.size, 0))
    if magic != MAGIC or version > VERSION:
        raise NewerState(f"its state has format {version}, and this release reads up to {VERSION}: upgrade")
    sizes = struct.unpack(f"<{count}Q", os.pread(file, 8 * count, HEADER.size))
    parts: list[bytes | bytearray] = []
    for size, offset in zip(sizes, _offsets(sizes), strict=True):
        # The pickle is read in place if it is bytes, and arrays are writable only if their buffers are.
        small_pickle = not parts and size < 1 << 30
        parts.append(os.pread(file, size, offset) if small_pickle else _read_buffer(file, size, offset))
    return parts


def _read_buffer(file: int, size: int, offset: int) -> bytearray:
    buffer, done = bytearray(size), 0
    while done < size:
        if not (got := os.preadv(file, [memoryview(buffer)[done:]], offset + done)):
            raise EOFError("the stored state is cut short")
        done += got
    return buffer


def _offsets(sizes: Sequence[int]) -> Iterator[int]:
    offset = HEADER.size + 8 * len(sizes)
    for size in sizes:
        yield offset
        offset = (offset + size + PAGE - 1) // PAGE * PAGE


def blame(named: Mapping[str, object], code: Code) -> str | None:
    """The path of the innermost value that cannot be pickled."""
    culprit, seen = None, set()
    for _ in range(MAX_DEPTH):
        bad = next((path for path, v in named.items() if id(v) not in seen and not _pickles(v, code)), None)
        if bad is None:
            break
        culprit = bad
        seen.add(id(named[bad]))
        named = {bad + step: inner for step, inner in _children(named[bad]).items()}
    return culprit


def _pickles(value: object, code: Code) -> bool:
    try:
        dump(value, code)
    except Exception:
        return False
    return True


def _children(value: object) -> dict[str, object]:
    if isinstance(value, dict):
        return {f"[{key!r:.60}]": inner for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return {f"[{index}]": inner for index, inner in enumerate(value)}
    with suppress(Exception):
        state = value.__getstate__()
        groups = state if isinstance(state, tuple) else (state,)  # A pair, for a class with slots.
        return {f".{name}": inner for group in groups if group for name, inner in group.items()}
    return {}
