"""Pickles an actor's state so that it means the same after a wake, or refuses to.

It also tells whether the pickle is sure to load, which spares most saves a trial wake.
"""

from __future__ import annotations

import copyreg
import enum
import gc
import mmap
import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping
from functools import partial
from operator import methodcaller
from types import BuiltinFunctionType, CellType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from substrate.client import pickling
from substrate.worker.sandbox.python.guest import graph, loaders, views
from substrate.worker.sandbox.python.guest.graph import Refused
from substrate.worker.sandbox.python.guest.state import PAGE, Code, Parts, definition

Reducer = Callable[[Any], Any]

_ALWAYS_INSTALLED = sys.stdlib_module_names | {"cloudpickle", "numpy", "substrate"}
# These classes pickle themselves, and always load again.
_RELIABLE = {
    "builtins": {"cell", "code", "complex", "ellipsis", "method", "object", "range", "slice"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "logging": {"Logger", "RootLogger"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "random": {"Random"},
    "re": {"Pattern"},
    "types": {"SimpleNamespace"},
    "uuid": {"UUID"},
}
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
_DUMP_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")
_LOAD_HOOKS = (
    *("__new__", "__getnewargs__", "__getnewargs_ex__", "__setstate__"),
    *("__getattr__", "__getattribute__", "__setattr__", "__hash__"),
)
_FILE = "is a file object. Keep its path instead, or leave it out with __getstate__"
# Pickle accepts these, or would give a worse reason. A subclass with its own way of pickling is let through.
_REFUSED = {
    **dict.fromkeys([("io", "TextIOWrapper"), ("io", "FileIO"), ("io", "BufferedRandom")], _FILE),
    **dict.fromkeys([("io", "BufferedReader"), ("io", "BufferedWriter")], _FILE),
    ("multiprocessing.connection", "Connection"): "is a pipe's end. Leave it out with __getstate__",
    ("gymnasium.utils.ezpickle", "EzPickle"): (
        "pickles only its constructor's arguments (EzPickle), so a wake would reset it. "
        "Give it a __getstate__ and a __setstate__ that keep its state"
    ),
}
_DICT_VIEWS = {
    type(getattr(mapping, name)()): name
    for mapping in (dict[str, None](), OrderedDict[str, None]())
    for name in ("keys", "values", "items")
}


class Dumped(NamedTuple):
    parts: Parts
    sure_to_load: bool


def dump(state: object, code: Code, named: Callable[[], Mapping[str, object]]) -> Dumped:
    """Pickle `state`, or raise Refused. `named` gives the values in it that belong to the actor."""
    shared = views.Views()
    pickler = _Pickler(code, shared)
    parts = pickler.run(state)
    if shared.plan(lambda: pickler.memo.copy(), lambda: _held(named(), code)):
        parts = (pickler := _Pickler(code, shared)).run(state)
    return Dumped(parts, pickler.sure_to_load)


class _Pickler(pickling.Pickler):
    def __init__(self, code: Code, shared: views.Views) -> None:
        self.sure_to_load = True
        self._code, self._views = code, shared
        self._reducers: dict[int, tuple[type, Reducer]] = {}
        self._latest: object = None
        pieces: list[Any] = []
        buffers: Parts = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= PAGE:
                buffers.append([raw])
            return raw.nbytes < PAGE

        super().__init__(SimpleNamespace(write=pieces.append), stays_inside)
        self._pieces, self._buffers = pieces, buffers

    def run(self, state: object) -> Parts:
        try:
            self.dump(state)
        except Refused:
            raise
        except BaseException as error:  # A hook may even call `sys.exit`.
            if isinstance(error.__cause__, RecursionError):
                raise graph.TooDeep from None
            reason = f"cannot be pickled ({type(error).__name__}: {error}). Leave it out with __getstate__"
            raise Refused(self._latest, reason) from None
        finally:
            self._reducers.clear()  # They refer to us, and a cycle would keep the state's old values alive.
        return [[memoryview(piece) for piece in self._pieces], *self._buffers]

    def reducer_override(self, value: Any) -> Any:
        """Sees all but numbers, strings and the built-in containers."""
        self._latest = value
        if (position := self._code.positions.get(id(value))) is not None:
            return definition, (position,)
        if id(kind := type(value)) not in self._reducers:
            self._reducers[id(kind)] = kind, self._reducer_for(kind)
        return self._reducers[id(kind)][1](value)

    def shared_cell(self, cell: CellType) -> object:
        if place := self._code.cells.get(id(cell)):
            return pickling.Later(loaders.closure_cell, *place)
        return super().shared_cell(cell)

    def _reducer_for(self, kind: type) -> Reducer:
        if issubclass(kind, _CODE) or kind.__name__ == "cython_function_or_method":
            return self._reduce_code
        if reason := _refusal(kind):
            return partial(_refuse, reason)
        numpy = sys.modules.get("numpy")
        if kind is mmap.mmap:
            return self._views.reduce_mapping
        if kind is MappingProxyType or (type(kind) is type and kind in _DICT_VIEWS):
            return _reduce_dict_view
        if _is_plain(kind):
            if id(kind) in self._code.positions:
                return lambda _: NotImplemented
            return _singletons_of(kind, super().reducer_override)
        self.sure_to_load &= _is_reliable(kind)
        if numpy and issubclass(kind, numpy.ndarray):
            return self._views.reduce_array
        if kind is memoryview:
            return views.reduce_memoryview
        if kind is type(os.environ):
            return _reduce_environment
        if issubclass(kind, BaseException) and not _overrides(kind, BaseException, _DUMP_HOOKS):
            return _reduce_exception
        if issubclass(kind, dict) and not _overrides(kind, dict, _DUMP_HOOKS):
            return _reduce_dict_subclass
        if id(kind) not in self._code.positions and not _overrides(kind, object, (*_DUMP_HOOKS, "__new__")):
            return _singletons_of(kind, super().reducer_override)
        return super().reducer_override

    def _reduce_code(self, value: Any) -> Any:
        reduced = NotImplemented if value is definition else super().reducer_override(value)
        if not (isinstance(value, FunctionType) and pickling.is_by_value(reduced)):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or "builtins"
            by_name = reduced is NotImplemented or (
                isinstance(value, type) and not pickling.is_by_value(reduced)
            )
            self.sure_to_load &= by_name and _package(module) in _ALWAYS_INSTALLED
        # A function that was made as the actor ran goes on sharing the variables of the code that made it.
        elif owner := self._code.owners.get(id(value.__globals__)):
            return pickling.with_globals(reduced, pickling.Later(getattr, owner, "__globals__"))
        return reduced


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _overrides(kind: type, base: type, hooks: tuple[str, ...]) -> bool:
    differs = any(getattr(kind, hook, None) not in (None, getattr(base, hook, None)) for hook in hooks)
    return differs or kind in copyreg.dispatch_table


def _is_plain(kind: type) -> bool:
    """Whether loading an instance only makes it and fills in its attributes."""
    return kind is object or (
        kind.__module__ != "builtins" and not _overrides(kind, object, _DUMP_HOOKS + _LOAD_HOOKS)
    )


def _is_reliable(kind: type) -> bool:
    if issubclass(kind, enum.Enum):
        return all(isinstance(member.value, int | str) for member in kind)
    is_named_tuple = kind.__bases__ == (tuple,) and "_field_defaults" in vars(kind)
    is_known = kind.__qualname__ in _RELIABLE.get(kind.__module__, ()) or kind is pickling.Later
    return is_named_tuple or is_known or _package(kind.__module__) == "numpy"


def _refusal(kind: type) -> str | None:
    for (module, name), reason in _REFUSED.items():
        base = getattr(sys.modules.get(module), name, None)
        if base and issubclass(kind, base) and not _overrides(kind, base, _DUMP_HOOKS):
            return reason
    return None


def _refuse(reason: str, value: object) -> Any:
    for name in ("stdout", "stderr"):
        if value is getattr(sys, f"__{name}__"):
            return getattr, (sys, f"__{name}__")
    raise Refused(value, reason)


def _singletons_of(kind: type, otherwise: Reducer) -> Reducer:
    """An installed module's own instances, such as its sentinels, keep their identity."""
    names: dict[int, tuple[str, str]] = {}
    for module in list(sys.modules) if kind is object else [kind.__module__]:
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
            if type(value) is kind and not pickling.is_local(module):
                names.setdefault(id(value), (module, name))

    def reduce(value: object) -> Any:
        if id(value) not in names:
            return otherwise(value)
        return loaders.module_global, (*names[id(value)], kind), value.__getstate__()

    return reduce


def _reduce_environment(value: object) -> Any:
    return getattr, (os, "environ" if value is os.environ else "environb")


def _reduce_dict_view(view: object) -> Any:
    """Pickle a view as a view of the same dict, which cloudpickle would copy."""
    (mapping,) = gc.get_referents(view)
    return methodcaller(_DICT_VIEWS[type(view)]) if type(view) in _DICT_VIEWS else type(view), (mapping,)


def _reduce_dict_subclass(value: dict[Any, Any]) -> Any:
    if getattr(value, "__dict__", None) is not value:
        return NotImplemented
    return loaders.attribute_dict, (type(value),), None, None, iter(dict.items(value))


def _reduce_exception(error: BaseException) -> Any:
    """Pickle an exception with its `args` set again, since its constructor may wrap them a second time."""
    return type(error), error.args, vars(error) | {"args": error.args}


def _held(named: Mapping[str, object], code: Code) -> Container[int]:
    """The ids of what the actor holds, except inside installed classes with their own way of pickling."""

    def steps(value: object) -> graph.Steps:
        kind = type(value)
        is_foreign = (
            id(kind) not in code.positions and _package(kind.__module__) not in sys.stdlib_module_names
        )
        return () if is_foreign and _overrides(kind, object, _DUMP_HOOKS) else graph.live_steps(value)

    return {id(place.value): place.value for place in graph.walk(named, steps)}
