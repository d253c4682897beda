"""Pickles that cross between a client and a Python actor. Both ends use this; the server never does.

What is installed goes by name. What comes from a script, a notebook or a module beside them goes by value.
"""

from __future__ import annotations

import functools
import io
import pickle
import random
import sys
import sysconfig
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

# Functions travel as bytecode, which only this kind of interpreter can run.
INTERPRETER = sys.implementation.cache_tag
PROTOCOL = 5

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"
_registering = threading.RLock()
# Classes that exist here in full. A copy that arrives in a message must not replace their methods.
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()
_shipped_classes: dict[tuple[str, str], type] = {}


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # `from random import choice` must go on meaning the global generator, not a copy of it.
        for module, name in ((random, "_inst"), (sys.modules.get("numpy.random.mtrand"), "_rand")):
            if module and value is getattr(module, name):
                return getattr, (module, name)
        if isinstance(value, ModuleType) and _is_local(value.__name__):
            content = {
                k: v for k, v in vars(value).items() if k not in ("__builtins__", "__loader__", "__spec__")
            }
            return ModuleType, (value.__name__,), content
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need.
            make, fields = self.dispatch_table[CodeType](value)
            return make, tuple(value.co_filename if field == "<dynamic-code>" else field for field in fields)
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        if not _is_local(value.__module__):
            return super().reducer_override(value)
        with _registering:
            if value.__module__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(value)
            cloudpickle.register_pickle_by_value(home := sys.modules[value.__module__])
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(home)


class _CodePickler(Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, PROTOCOL)
        self.definitions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        is_module = isinstance(value, ModuleType) and reduced is not NotImplemented
        if _is_by_value(reduced) or is_module or type(value) is object:  # The last is a sentinel.
            self.definitions.append(value)
        return reduced


class _MessagePickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and _is_by_value(reduced)):
            return reduced
        _own_classes.add(value)
        make, arguments, content, _, _, fill = reduced
        named = value.__module__, value.__qualname__
        return _find_class, (*named, make, arguments), (fill, content), None, None, _fill_class


def dump_code(cls: type) -> bytes:
    """The class, and a list of all that went with it by value."""
    pickler = _CodePickler(file := io.BytesIO())
    pickler.dump(cls)
    pickler.dump(tuple(pickler.definitions))
    _own_classes.update(each for each in pickler.definitions if isinstance(each, type))
    return zlib.compress(file.getvalue(), 1)


def load_code(code: bytes) -> tuple[type, tuple[Any, ...]]:
    unpickler = pickle.Unpickler(io.BytesIO(zlib.decompress(code)))
    cls, definitions = unpickler.load(), unpickler.load()
    for each in definitions:
        if isinstance(each, type):
            _own_classes.add(each)
            if "<locals>" not in each.__qualname__:
                _shipped_classes[each.__module__, each.__qualname__] = each
    return cls, definitions


def dump_message(value: object) -> bytes:
    """For `pickle.loads`. Where the other end has a class of the same name, it uses that one."""
    _MessagePickler(file := io.BytesIO(), PROTOCOL).dump(value)
    return file.getvalue()


def _find_class(module: str, name: str, make: Callable[..., type], arguments: tuple[Any, ...]) -> type:
    with suppress(KeyError, AttributeError):
        found = _shipped_classes.get((module, name)) or functools.reduce(
            getattr, name.split("."), sys.modules[module]
        )
        if isinstance(found, type):
            _own_classes.add(found)
            return found
    return make(*arguments)


def _fill_class(cls: type, filling: tuple[Callable[[type, Any], None], Any]) -> None:
    if cls not in _own_classes:
        filling[0](cls, filling[1])


def _is_by_value(reduced: Any) -> bool:
    """cloudpickle makes an empty class or function first, and names what fills it in sixth place."""
    return reduced is not NotImplemented and len(reduced) == 6


def _is_local(module_name: str | None) -> bool:
    module = sys.modules.get(module_name or "")
    if module is None or module.__name__.partition(".")[0] == "substrate":
        return False
    content = vars(module)
    if file := content.get("__file__"):
        return file.endswith(".py") and not _is_installed(file)
    return any(not _is_installed(folder) for folder in content.get("__path__", ()))


def _is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path


def rebuild_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
