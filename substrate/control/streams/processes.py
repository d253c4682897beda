"""The host's side of the guest's process streams."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from google.protobuf import json_format
from google.protobuf.message import Message

from substrate.errors import ConnectionLost, InvalidArgument
from substrate.guest import frames
from substrate.model import specs
from substrate.net.session import Stream
from substrate.proto import control_pb2 as pb

MAX_SIGNAL = 64
MAX_ID_LENGTH = 200
MAX_ANSWER_BYTES = 8 << 20


class Exit(msgspec.Struct):
    code: Annotated[int, msgspec.Meta(ge=0, le=255)]
    timed_out: bool
    signal: Annotated[int, msgspec.Meta(ge=0, le=MAX_SIGNAL)] = 0  # Older guests leave it out.


class Started(msgspec.Struct):
    pid: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    terminal: bool


def start_request(op: str, request: pb.StartProcessRequest) -> dict[str, Any]:
    if not request.command:
        raise InvalidArgument("the command is empty")
    if len(request.id) > MAX_ID_LENGTH:
        raise InvalidArgument(f"a process's id has at most {MAX_ID_LENGTH} characters")
    command, env = list(request.command), dict(request.env)
    specs.check_process(command, env, request.cwd)
    return {
        "op": f"{op}_as" if request.user else op,  # An older guest must refuse it, not ignore the user.
        "user": specs.check_user(request.user),
        "id": request.id or secrets.token_hex(8),
        "command": command,
        "cwd": request.cwd,
        "env": env,
        "timeout": specs.check_seconds(request.timeout, "timeout"),
        "stdin": request.stdin,
        "terminal": _size(request.terminal) if request.HasField("terminal") else None,
        "passive": request.passive,
    }


async def send_input(stream: Stream, send: pb.ProcessInput) -> None:
    if not 0 <= send.signal <= MAX_SIGNAL:
        raise InvalidArgument(f"{send.signal} is not a signal")
    data = send.stdin
    for start in range(0, len(data), frames.MAX_DATA):
        await stream.write(frames.encode(frames.STDIN, 0, data[start : start + frames.MAX_DATA]))
    resize = _size(send.resize) if send.HasField("resize") else None
    if send.signal or send.close_stdin or resize:
        order = {"signal": send.signal, "close_stdin": send.close_stdin, "resize": resize}
        await stream.write(frames.encode(frames.CONTROL, 0, msgspec.json.encode(order)))


async def read_output(stream: Stream, *, until_exit: bool) -> AsyncIterator[pb.ProcessOutput]:
    decoder = frames.Decoder()
    try:
        while True:
            if notice := await stream.next_notice():
                yield pb.ProcessOutput(notice=notice)
                continue
            if not (data := await stream.read()):
                break
            for kind, offset, payload in _joined(decoder.feed(data)):
                if kind == frames.STDOUT:
                    yield pb.ProcessOutput(stdout=payload, offset=offset)
                elif kind == frames.STDERR:
                    yield pb.ProcessOutput(stderr=payload, offset=offset)
                elif kind == frames.STARTED:
                    started = msgspec.json.decode(payload, type=Started)
                    yield pb.ProcessOutput(started=pb.ProcessStarted(**msgspec.structs.asdict(started)))
                else:
                    ended = msgspec.json.decode(payload, type=Exit)
                    yield pb.ProcessOutput(exit=pb.ProcessExit(**msgspec.structs.asdict(ended)))
                    return
    except (frames.ProtocolError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConnectionLost(f"the guest broke the channel's protocol: {error}") from None
    if until_exit:
        raise ConnectionLost("the process's output ended without an exit code")


async def read_message(stream: Stream, message: Message) -> None:
    """Fill in a message from the JSON that is the guest's whole answer."""
    stream.write_eof()
    text = bytearray()
    while len(text) <= MAX_ANSWER_BYTES and (data := await stream.read()):
        text += data
    if len(text) > MAX_ANSWER_BYTES:
        raise InvalidArgument(f"the sandbox's answer is over the limit of {MAX_ANSWER_BYTES >> 20} MiB")
    try:
        json_format.Parse(bytes(text), message)
    except (json_format.ParseError, UnicodeError) as error:
        raise ConnectionLost(f"the guest broke the channel's protocol: {error}") from None


def _joined(records: list[tuple[int, int, bytes]]) -> list[tuple[int, int, bytes]]:
    """Join pieces of output that follow on each other: a gRPC message costs more than its bytes do."""
    runs: list[tuple[int, int, list[bytes]]] = []
    following = None
    for kind, offset, payload in records:
        if (kind, offset) != following:
            runs.append((kind, offset, []))
        runs[-1][2].append(payload)
        following = (kind, offset + len(payload)) if kind in (frames.STDOUT, frames.STDERR) else None
    return [(kind, offset, b"".join(pieces)) for kind, offset, pieces in runs]


def _size(size: pb.TerminalSize) -> list[int]:
    return [min(max(size.rows, 0), 0xFFFF) or 24, min(max(size.columns, 0), 0xFFFF) or 80]
