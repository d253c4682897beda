"""Python objects as actors: making one, and calling its methods."""

from __future__ import annotations

import linecache
import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from substrate.client import arguments, pickling
from substrate.client.arguments import Duration
from substrate.client.endpoint import MAX_MESSAGE_BYTES
from substrate.errors import InvalidArgument
from substrate.model.units import format_size
from substrate.proto import control_pb2 as pb

MAX_VALUE_BYTES = MAX_MESSAGE_BYTES - (4 << 20)  # Leaves room for the code, which goes with a spawn.
MAX_SEED = 2**32 - 1  # numpy's global generator takes no more.

_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


class RemoteError(Exception):
    """The actor's own traceback, as an exception's cause. Raised itself if that exception cannot travel."""


class Methods:
    """`actor.call.step(1)` calls a method, and `actor.call(timeout=5).step(1)` does so with options."""

    def __init__(
        self, send: Callable[[pb.CallRequest], Any], timeout: float = 0, durable: bool = False
    ) -> None:
        self.__send, self.__timeout, self.__durable = send, timeout, durable

    def __call__(self, *, timeout: Duration | None = None, durable: bool = False) -> Methods:
        return Methods(self.__send, arguments.seconds(timeout, "timeout"), durable)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):  # Notebooks and debuggers probe for such names.
            raise AttributeError(f"{name} is private: to call it anyway, write call[{name!r}]()")
        return self[name]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        method = arguments.text(name, "the method's name")

        def call(*args: Any, **kwargs: Any) -> Any:
            request = pb.CallRequest(
                method=method,
                arguments=pack_arguments(args, kwargs),
                interpreter=pickling.INTERPRETER,
                timeout=self.__timeout,
                durable=self.__durable,
            )
            return self.__send(request)

        return call


def pack_code(cls: type) -> pb.PythonClass:
    if not isinstance(cls, type):
        raise InvalidArgument(f"spawn takes a class, not an instance of {type(cls).__name__}")
    try:
        code = pickling.dump_code(cls)
    except Exception as error:
        raise InvalidArgument(
            f"{cls.__qualname__}, or a global variable that it uses, cannot be pickled: {error}"
        ) from error
    return pb.PythonClass(name=cls.__qualname__, code=code, interpreter=pickling.INTERPRETER)


def pack_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    if isinstance(args, str | bytes) or not isinstance(args, Sequence):
        raise InvalidArgument(f"args must be a tuple, not {type(args).__name__}: write args=(value,)")
    if not isinstance(kwargs, Mapping):
        raise InvalidArgument(f"kwargs must be a dict, not {type(kwargs).__name__}")
    try:
        packed = pickling.dump_message((tuple(args), dict(kwargs)))
    except Exception as error:
        raise InvalidArgument(f"the arguments cannot be pickled: {error}") from error
    if len(packed) > MAX_VALUE_BYTES:
        raise InvalidArgument(f"the arguments are over the limit of {format_size(MAX_VALUE_BYTES)}")
    return packed


def seed(value: int) -> int:
    return arguments.whole_number(value, "a seed", least=0, most=MAX_SEED)


def seeds(values: Iterable[int] | None, count: int) -> list[int]:
    if values is None:
        return []
    if not isinstance(values, Iterable) or len(chosen := [seed(value) for value in values]) != count:
        raise InvalidArgument(f"seeds must be a list of {count}, one for each fork")
    return chosen


def unpack(result: pb.CallResult) -> Any:
    """Return or raise what the method did."""
    if not result.traceback:
        try:
            return pickle.loads(result.value)
        except Exception as cause:
            raise InvalidArgument(
                f"the method ran, but its result cannot be unpickled here ({type(cause).__name__}: {cause})"
            ) from cause
    remote = RemoteError(
        "in the actor:\n" + _FRAME_WITHOUT_SOURCE.sub(_add_source, result.traceback).rstrip()
    )
    try:
        error = pickle.loads(result.value)
    except Exception:
        raise remote from None
    # A method's `sys.exit` is not meant for the caller's process.
    if not isinstance(error, Exception):
        raise remote
    raise error from remote


def _add_source(frame: re.Match[str]) -> str:
    """Add source lines to a remote traceback, since the actor has only bytecode."""
    source = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {source}\n" if source else frame[0]
