"""envd's process service. Each command is a background process, so it outlives its connection."""

from __future__ import annotations

import secrets
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Literal

import msgspec

from ax_api.e2b import connect
from ax_api.e2b.connect import Call
from ax_api.e2b.web import unsupported
from substrate import aio
from substrate.errors import InvalidArgument, Missing, Timeout
from substrate.proto import control_pb2 as pb

ID_PREFIX = "e2b-"
KEEPALIVE: object = {"event": {"keepalive": {}}}


class Config(msgspec.Struct):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str = ""


class Size(msgspec.Struct):
    rows: int = 24
    cols: int = 80


class Pty(msgspec.Struct):
    size: Size = msgspec.field(default_factory=Size)


class Start(msgspec.Struct):
    process: Config
    pty: Pty | None = None
    tag: str = ""
    stdin: bool = True


class Selector(msgspec.Struct):
    pid: int


class About(msgspec.Struct):
    process: Selector

    def find(self, call: Call) -> aio.Process:
        return call.actor.process(self.process.pid)


class Input(msgspec.Struct):
    stdin: bytes = b""
    pty: bytes = b""


class Data(msgspec.Struct):
    input: Input


class SendInput(About):
    input: Input


class SendSignal(About):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM"]


class Update(About):
    pty: Pty


class InputEvent(msgspec.Struct):
    start: About | None = None
    data: Data | None = None


async def start(call: Call, asked: Start, seconds: float | None) -> AsyncGenerator[object, None]:
    if asked.tag:
        raise unsupported("tags on processes")
    config = asked.process
    outputs = call.actor.launch(
        [config.cmd, *config.args],
        cwd=connect.in_home(config.cwd) if config.cwd else _default_cwd(call),
        env=_default_env(call) | config.envs,
        user=call.user or None,
        stdin=asked.stdin,
        timeout=seconds,
        terminal=(asked.pty.size.rows, asked.pty.size.cols) if asked.pty else None,
        id=ID_PREFIX + secrets.token_hex(12),
    )
    try:
        async with aclosing(_events(outputs)) as events:
            async for event in events:
                yield event
    except Missing as error:  # Its working directory.
        raise InvalidArgument(str(error)) from None


def reconnect(call: Call, asked: About, seconds: float | None) -> AsyncGenerator[object, None]:
    return _events(asked.find(call).consume())


async def list_processes(call: Call, asked: dict[str, object]) -> object:
    def shown(process: pb.ProcessInfo) -> object:
        program, *arguments = process.command
        envs = dict(process.env.items() - _default_env(call).items())
        cwd = {} if process.cwd == _default_cwd(call) else {"cwd": process.cwd}
        return {"pid": process.pid, "config": {"cmd": program, "args": arguments, "envs": envs} | cwd}

    return {
        "processes": [shown(each) for each in await call.actor.processes() if each.id.startswith(ID_PREFIX)]
    }


async def send_input(call: Call, asked: SendInput) -> object:
    await asked.find(call).write(asked.input.stdin or asked.input.pty)
    return {}


async def stream_input(call: Call, events: AsyncIterator[InputEvent]) -> object:
    process = None
    async for event in events:
        process = event.start.find(call) if event.start else process
        if not process:
            raise InvalidArgument("a stream of input must begin by naming its process")
        if event.data:
            await process.write(event.data.input.stdin or event.data.input.pty)
    return {}


async def close_stdin(call: Call, asked: About) -> object:
    await asked.find(call).write(close=True)
    return {}


async def send_signal(call: Call, asked: SendSignal) -> object:
    await asked.find(call).signal(signal.Signals[asked.signal.removeprefix("SIGNAL_")])
    return {}


async def update(call: Call, asked: Update) -> object:
    await asked.find(call).resize(asked.pty.size.rows, asked.pty.size.cols)
    return {}


def _default_cwd(call: Call) -> str:
    return call.sandbox.record.cwd or "~"


def _default_env(call: Call) -> dict[str, str]:
    record = call.sandbox.record
    return {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": call.actor.name,
        "E2B_TEMPLATE_ID": record.template,
    } | record.env


async def _events(outputs: AsyncGenerator[pb.ProcessOutput, None]) -> AsyncGenerator[object, None]:
    is_terminal = False
    async with aclosing(outputs):
        async for output in outputs:
            match kind := output.WhichOneof("output"):
                case "started":
                    is_terminal = output.started.terminal
                    yield {"event": {"start": {"pid": output.started.pid}}}
                case "stdout" | "stderr":
                    yield {"event": {"data": {"pty" if is_terminal else kind: getattr(output, kind)}}}
                case "exit":
                    yield {"event": {"end": _ending(output.exit)}}


def _ending(ended: pb.ProcessExit) -> object:
    if ended.timed_out:
        raise Timeout("the command's time-out has passed, and it was killed")
    if ended.signal:
        status = f"signal: {(signal.strsignal(ended.signal) or str(ended.signal)).lower()}"
        return {"exitCode": -1, "exited": False, "status": status, "error": status}
    status = f"exit status {ended.code}"
    return {"exitCode": ended.code, "exited": True, "status": status} | (
        {"error": status} if ended.code else {}
    )


routes = [
    connect.server_stream("/process.Process/Start", Start, start, KEEPALIVE),
    connect.server_stream("/process.Process/Connect", About, reconnect, KEEPALIVE),
    connect.unary("/process.Process/List", dict[str, object], list_processes),
    connect.unary("/process.Process/SendInput", SendInput, send_input),
    connect.client_stream("/process.Process/StreamInput", InputEvent, stream_input),
    connect.unary("/process.Process/CloseStdin", About, close_stdin),
    connect.unary("/process.Process/SendSignal", SendSignal, send_signal),
    connect.unary("/process.Process/Update", Update, update),
]
