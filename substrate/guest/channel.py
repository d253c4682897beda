"""The guest's end of the channel: stdin and stdout, which a restore replaces."""

from __future__ import annotations

import json
import os
import select
import time
from collections.abc import Awaitable, Callable

from . import frames, loop
from .flow import Flow, Reset
from .identity import Identity
from .receive_buffer import ReceiveBuffer
from .relocator import Relocator

TYPE_CHECKING = False  # Importing `typing` would add to every snapshot.
if TYPE_CHECKING:
    from typing import Any

INPUT, OUTPUT = 0, 1
BACKLOG_LIMIT = 256 << 10

Request = dict[str, "Any"]


class Stream:
    def __init__(self, channel: Channel, stream: int) -> None:
        self.flow = Flow(stream, channel.send_stream_frame, frames.WINDOW + frames.OVERDRAFT)
        self.task: loop.Task | None = None  # Cancelled by a reset.
        self.changed = loop.Signal()
        self._channel = channel

    async def read(self) -> bytes:
        await self.changed.until(self.flow.can_take)
        return self.flow.take()

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            await self._channel.room()
            await self.changed.until(self.flow.can_put)
            rest = self.flow.put(rest)

    def end(self) -> None:
        self.flow.end()
        self._channel.on_change(self)

    def reset(self, error: Reset) -> None:
        self.flow.reset(error)
        self._channel.on_change(self)


Handler = Callable[[Stream, Request], Awaitable[None]]


class Channel:
    def __init__(self) -> None:
        self.handlers: dict[str, Handler] = {}
        self.status: Callable[[], Request] = dict
        self.exit_code: Callable[[], int | None] = lambda: None
        self.kill: Callable[[str], None] = lambda _: None
        self._streams: dict[int, Stream] = {}
        self._last_stream = -1
        self._backlog = bytearray()
        self._backlog_changed = loop.Signal()
        self._incoming = ReceiveBuffer()
        self._session = ""
        self._sent = self._received = 0  # Bytes of stream frames in this session.
        self._quiet = False
        self._identity = Identity()
        self._relocator = Relocator()

    def send(self, kind: int, payload: bytes) -> None:
        self._queue(frames.encode(kind, 0, payload))

    def notify_host(self, notice: Request) -> None:
        self.send(frames.NOTICE, json.dumps(notice).encode())

    def send_stream_frame(self, frame: bytes) -> None:
        self._sent += len(frame)
        self._queue(frame)

    async def room(self) -> None:
        await self._backlog_changed.until(lambda: len(self._backlog) < BACKLOG_LIMIT)

    def open(self, request: Request, handler: Handler) -> bool:
        """Open a stream to the host and run `handler` on it. False if too many are open."""
        if len(self._streams) >= frames.MAX_STREAMS:
            return False
        self._last_stream += 2
        self.send_stream_frame(frames.encode(frames.OPEN, self._last_stream, json.dumps(request).encode()))
        self._serve(self._last_stream, request, handler)
        return True

    def on_change(self, stream: Stream) -> None:
        stream.changed.notify()
        if stream.flow.closed:
            self._streams.pop(stream.flow.id, None)
        if stream.flow.error and stream.task:
            stream.task.cancel()

    async def run(self) -> None:
        self._unblock()
        loop.Task(self._keep_writing())
        while True:
            await loop.readable(INPUT)
            self._read()
            if self._quiet:
                self._block_for_snapshot()

    def _block_for_snapshot(self) -> None:
        """Block the whole loop, so that a snapshot falls between frames in both directions."""
        began = time.monotonic()
        self._incoming.shrink()
        while self._quiet:
            while (
                self._backlog
            ):  # Each time, since the next barrier may arrive along with the last one's end.
                select.select([], [OUTPUT], [])
                self._write()
            select.select([INPUT], [], [])
            self._read()
        loop.skip(time.monotonic() - began)

    def _unblock(self) -> None:
        os.set_blocking(INPUT, False)
        os.set_blocking(OUTPUT, False)

    def _queue(self, frame: bytes) -> None:
        self._backlog += frame
        self._backlog_changed.notify()

    async def _keep_writing(self) -> None:
        while True:
            await self._backlog_changed.until(lambda: self._backlog)
            self._write()
            if self._backlog:
                await loop.writable(OUTPUT)

    def _write(self) -> None:
        try:
            del self._backlog[: os.write(OUTPUT, self._backlog)]
        except BlockingIOError:
            return
        self._backlog_changed.notify()

    def _read(self) -> None:
        try:
            count = os.readv(INPUT, [self._incoming.room()])
        except BlockingIOError:
            return
        if not count:
            os._exit(0)  # The worker is gone.
        self._incoming.add(count)
        arrived, size = frames.split(self._incoming.unparsed)
        self._incoming.consume(size)
        for kind, stream, payload in arrived:
            if frames.is_stream_frame(kind):
                self._received += frames.HEADER.size + len(payload)
                self._on_stream_frame(kind, stream, payload)
            elif kind == frames.ATTACH:
                self._attach(stream, json.loads(bytes(payload)))
            elif kind == frames.KILL:
                self.kill(bytes(payload).decode())
            elif kind == frames.FROZEN:
                loop.skip(stream / 1e6)
            elif kind == frames.PROCEED:
                self._relocator.end()
                self._quiet = False
            elif kind in (frames.PROBE, frames.BARRIER):
                status = self.status()
                if payload:
                    status["error"] = self._relocator.begin(json.loads(bytes(payload)))
                self._queue(frames.encode(frames.STATUS, stream, json.dumps(status).encode()))
                self._quiet = kind == frames.BARRIER

    def _attach(self, number: int, host: Request) -> None:
        """Keep the streams only if the host has exactly the history that we have."""
        self._unblock()
        self._quiet = False
        if "actor" in host:  # Before any request can reach a program.
            self._identity.show(host["actor"])
        self._relocator.end()
        kept = (host["session"], host["sent"], host["received"]) == (
            self._session,
            self._received,
            self._sent,
        )
        if not kept:
            for stream in list(self._streams.values()):
                stream.flow.error = Reset("the connection's other end is gone")
                self.on_change(stream)
            self._session, self._received, self._sent = host["session"], host["sent"], host["received"]
        self._queue(frames.encode(frames.ATTACHED, number, json.dumps({"kept": kept}).encode()))
        if (code := self.exit_code()) is not None:
            self.notify_host({"exit": code})

    def _on_stream_frame(self, kind: int, number: int, payload: memoryview) -> None:
        if kind == frames.OPEN:
            request = json.loads(bytes(payload))
            self._serve(number, request, self.handlers.get(request["op"], _refuse_unknown))
        elif stream := self._streams.get(number):
            stream.flow.receive(kind, payload)
            self.on_change(stream)

    def _serve(self, number: int, request: Request, handler: Handler) -> None:
        stream = self._streams[number] = Stream(self, number)
        loop.Task(_run_handler(handler, stream, request))


async def _run_handler(handler: Handler, stream: Stream, request: Request) -> None:
    stream.task = loop.current()
    if stream.flow.error:
        stream.task.cancel()
    try:
        await handler(stream, request)
    except Exception as error:
        stream.reset(as_reset(error))
    else:
        stream.end()


def as_reset(error: Exception) -> Reset:
    """A handler's failure, as the host is told it."""
    if isinstance(error, Reset):
        return error
    if not isinstance(error, OSError):
        return Reset(f"the guest failed: {error!r}")
    kinds = {
        FileNotFoundError: "NotFound",
        PermissionError: "PermissionDenied",
        IsADirectoryError: "IsAFolder",
    }
    message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return Reset(message, kinds.get(type(error), "InvalidArgument" if error.filename else ""))


async def _refuse_unknown(stream: Stream, request: Request) -> None:
    raise Reset(f"this sandbox was started by a release that cannot {request['op']}", "Incompatible")
