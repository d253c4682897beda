"""The actor's own command, whose output is its log."""

from __future__ import annotations

import os
import signal

from . import frames, loop, sockets
from .channel import Channel
from .children import Child, Context
from .flow import Reset
from .output import Output

TAIL_BYTES = 1000


class Command:
    def __init__(self, channel: Channel, command: list[str], context: Context) -> None:
        self.code: int | None = None  # Set once all its output has been sent.
        self._name = command[0]
        self._channel = channel
        self._changed = loop.Signal()
        self._tail = b""
        nothing, (source, sink) = os.open(os.devnull, os.O_RDONLY), os.pipe()
        self.child = Child(command, context, (nothing, sink, sink))
        os.close(nothing)
        os.close(sink)
        self._output = Output(source, self._changed, lossless=True)
        loop.Task(self._send_log())
        loop.Task(self._report_exit())

    async def wait_until_listening(self, port: int, timeout: float) -> None:
        began = loop.now()
        while not (sock := await sockets.connect(port)):
            waited = loop.now() - began
            if await self._changed.until(lambda: self.code is not None, min(0.005 + waited / 20, 0.25)):
                raise Reset(self.explain(f"exited with code {self.code} before it listened"), "StartFailed")
            if waited > timeout:
                raise Reset(
                    self.explain(f"did not listen on port {port} within {timeout:g} s"), "StartFailed"
                )
        await sockets.hang_up(sock)

    async def terminate(self, grace: float) -> None:
        if self.code is None:
            self.child.signal(signal.SIGTERM)
            await self._changed.until(lambda: self.code is not None, grace)

    def explain(self, what: str) -> str:
        tail = self._tail.decode(errors="replace").strip()
        return f"the command {self._name!r} {what}" + (f"; it last printed: {tail}" if tail else "")

    async def _send_log(self) -> None:
        while True:
            await self._changed.until(lambda: self._output.data)
            await self._channel.room()
            _, data = self._output.read(0)
            self._tail = (self._tail + data)[-TAIL_BYTES:]
            self._channel.send(frames.LOG, data)

    async def _report_exit(self) -> None:
        await self.child.wait()
        self._output.catch_up()
        end = self._output.end
        await self._changed.until(lambda: self._output.start >= end)
        self.code = self.child.code
        self._changed.notify()
        self._channel.notify_host({"exit": self.code})
