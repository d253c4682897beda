"""Converts callers' arguments to Control messages, with a clear error for each invalid one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, TypedDict

from substrate.errors import InvalidArgument
from substrate.model.names import check_labels
from substrate.model.units import MAX_PRIORITY, parse_cpu, parse_duration, parse_size
from substrate.proto import control_pb2 as pb

CHUNK_BYTES = 2**20

Text = str | os.PathLike[str]
Duration = float | str
Data = bytes | bytearray | memoryview | str | IO[bytes] | IO[str]


class SpecOptions(TypedDict, total=False):
    command: Sequence[Text] | None
    port: int | None
    start_timeout: float | str | None
    image: str | None
    env: Mapping[str, str] | None
    secret_env: Mapping[str, tuple[str, str]] | None
    cwd: Text | None
    user: str | int | None
    memory: int | str | None
    cpu: float | str | None
    priority: int | None
    egress: Sequence[str] | None
    persist: Sequence[Text] | None
    trace: bool


def actor_spec(options: SpecOptions) -> pb.ActorSpec:
    if unknown := sorted(set(options) - set(SpecOptions.__annotations__)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    spec = pb.ActorSpec(
        command=texts(options.get("command"), "command"),
        image=text(options.get("image") or "", "image"),
        env=environment(options.get("env")),
        cwd=text(options.get("cwd") or "", "cwd"),
        user=user_name(options.get("user")),
        persist=texts(options.get("persist"), "persist"),
        trace=bool(options.get("trace")),
    )
    if (patience := options.get("start_timeout")) is not None:
        spec.start_timeout = parse_duration(patience)
    if (port := options.get("port")) is not None:
        spec.port = whole_number(port, "port", most=65535)
    if (memory := options.get("memory")) is not None:
        spec.memory = int(_positive(parse_size(memory), "memory"))
    if (cpu := options.get("cpu")) is not None:
        spec.cpu = _positive(parse_cpu(cpu), "cpu")
    if (priority := options.get("priority")) is not None:
        spec.priority = whole_number(priority, "priority", least=-MAX_PRIORITY, most=MAX_PRIORITY)
    if (egress := options.get("egress")) is not None:
        spec.access.CopyFrom(pb.Access(egress=texts(egress, "egress")))
    for variable, source in (options.get("secret_env") or {}).items():
        if len(pair := texts(source, f"secret_env[{variable!r}]")) != 2:
            raise InvalidArgument(f"secret_env[{variable!r}] must be a pair: the secret's name and its key")
        spec.secret_env[variable].CopyFrom(pb.SecretKey(name=pair[0], key=pair[1]))
    return spec


def process_request(
    command: Sequence[Text],
    cwd: Text | None,
    env: Mapping[str, str] | None,
    timeout: Duration | None,
    user: str | int | None = None,
) -> pb.StartProcessRequest:
    if not (words := texts(command, "command")):
        raise InvalidArgument("the command is empty")
    return pb.StartProcessRequest(
        command=words,
        cwd=text(cwd or "", "cwd"),
        env=environment(env),
        timeout=seconds(timeout, "timeout"),
        user=user_name(user),
    )


def user_name(user: str | int | None) -> str:
    """A name or `UID[:GID]`. None gives the empty text, which is how Control spells "the actor's own"."""
    return "" if user is None else text(str(user) if type(user) is int else user, "user")


def text(value: object, what: str) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be a string, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidArgument(f"{what} cannot hold a NUL character")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} is not valid UTF-8: {value[:80]!r}") from None
    return value


def texts(values: Iterable[Text] | None, what: str) -> list[str]:
    if values is None:
        return []
    if isinstance(values, str):
        example = ["sh", "-c", values[:80]] if what == "command" else [values[:80]]
        raise InvalidArgument(f"{what} must be a list, not a string: write {example!r}")
    if isinstance(values, bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidArgument(f"{what} must be a list of strings, not {type(values).__name__}")
    return [text(value, f"each item of {what}") for value in values]


def environment(env: Mapping[str, str] | None) -> dict[str, str]:
    variables = _text_map(env, "env")
    for name in variables:
        if not name or "=" in name:
            raise InvalidArgument(f"{name[:80]!r} cannot name an environment variable")
    return variables


def labels(given: Mapping[str, str] | None) -> dict[str, str]:
    return check_labels(_text_map(given, "labels"))


def annotation_map(given: Mapping[str, str] | None) -> dict[str, str]:
    return _text_map(given, "annotations")


def suspends(on_expiry: str) -> bool:
    if on_expiry not in ("delete", "suspend"):
        raise InvalidArgument(f'on_expiry must be "delete" or "suspend", not {on_expiry!r}')
    return on_expiry == "suspend"


def terminal_size(size: tuple[int, int]) -> pb.TerminalSize:
    rows, columns = (whole_number(each, "a terminal's rows and columns", most=0xFFFF) for each in size)
    return pb.TerminalSize(rows=rows, columns=columns)


def seconds(duration: Duration | None, what: str) -> float:
    """A duration in seconds. None gives zero, which is how Control spells "no limit"."""
    return 0 if duration is None else _positive(parse_duration(duration), what)


def whole_number(value: int, what: str, *, least: int = 1, most: int = 2**31 - 1) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise InvalidArgument(f"{what} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def chunks(data: Data, what: str) -> Iterator[bytes]:
    """The content of bytes, text or an open file, in pieces that fit a message."""
    if isinstance(data, str):
        data = data.encode()
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        return (bytes(view[start : start + CHUNK_BYTES]) for start in range(0, len(view), CHUNK_BYTES))
    if not hasattr(data, "read"):
        raise InvalidArgument(f"{what} must be bytes, a string or an open file, not {type(data).__name__}")
    return _file_chunks(data)


def _file_chunks(file: IO[Any]) -> Iterator[bytes]:
    read = getattr(file, "read1", file.read)  # A pipe's bytes go on as they come.
    while piece := read(CHUNK_BYTES):
        yield piece.encode() if isinstance(piece, str) else piece


def _text_map(given: Mapping[str, str] | None, what: str) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{what} must be a dict, not {type(given).__name__}")
    return {text(key, f"each key of {what}"): text(value, f"{what}[{key!r}]") for key, value in given.items()}


def _positive(amount: float, what: str) -> float:
    if amount <= 0:
        raise InvalidArgument(f"{what} must be more than zero; leave it out for the default")
    return amount
