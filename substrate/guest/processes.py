"""Processes that the host starts: in the foreground of one stream, or in the background under an id."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import struct
import termios
from contextlib import suppress

from . import descriptors, frames, lineage, loop
from .channel import Request, Stream
from .children import Child, Context, sessions
from .flow import Reset
from .output import Output
from .shell_pipes import ShellPipes

REMEMBERED_IDS = 1024
KEPT_FINISHED = 64
DYING_SECONDS, DYING_POLL_SECONDS = 2, 0.005


class Process:
    def __init__(self, request: Request, context: Context, *, foreground: bool) -> None:
        self.passive: bool = request["passive"]
        self.has_timeout = bool(request["timeout"])
        self.timed_out = self.finished = False
        self.finished_at = 0.0
        self.changed = loop.Signal()
        self.request = request
        self._writing = False
        self._receivers: dict[Stream, list[int]] = {}  # The offsets of each stream that consumes the output.
        context = context.as_user(request.get("user", ""))
        cwd = request["cwd"]
        if request.get("launched") and f"{cwd}/".startswith("~/"):
            cwd = context.account.home + cwd[1:]
        context = context.derive(request["env"], cwd)
        if not os.path.isdir(context.cwd):
            raise Reset(f"the working directory {context.cwd} does not exist", "NotFound")
        self._terminal = request["terminal"] is not None
        self._stdin: int | None
        if self._terminal:
            master, slave = os.openpty()
            self._stdin, sources, stdio = os.dup(master), [master], (slave, slave, slave)
            self._resize(request["terminal"])
            context.env.setdefault("TERM", "xterm")
        else:
            (stdin, self._stdin), out, err = os.pipe(), os.pipe(), os.pipe()
            sources, stdio = [out[0], err[0]], (stdin, out[1], err[1])
        os.set_blocking(self._stdin, False)
        self.outputs = [Output(source, self.changed, lossless=foreground) for source in sources]
        try:
            self.child = Child(request["command"], context, stdio, shell=self.passive)
        except OSError as error:
            self._close_stdin()
            raise Reset(f"no process can be started: {error.strerror}", "NoCapacity") from error
        finally:
            for descriptor in set(stdio):
                os.close(descriptor)
        if not request["stdin"] and not self._terminal:
            self._close_stdin()
        self._shell_pipes = ShellPipes(self.child.pid, self.outputs, context) if self.passive else None
        loop.Task(self._supervise(request["timeout"] or None))

    async def send_output(self, stream: Stream, offsets: list[int], *, follow: bool) -> None:
        while True:
            finished = self.finished
            ends = [output.end for output in self.outputs]
            for index, output in enumerate(self.outputs):
                while offsets[index] < ends[index]:
                    offset, data = output.read(offsets[index])
                    offsets[index] = offset + len(data)
                    await stream.write(frames.encode(frames.STDOUT + index, offset, data))
                    if self._receivers:
                        self._drop_received()
            if finished:
                exited = {
                    "code": self.child.code,
                    "timed_out": self.timed_out,
                    "signal": self.child.killed_by,
                }
                await stream.write(frames.encode(frames.EXIT, 0, json.dumps(exited).encode()))
            if finished or not follow:
                return
            await self.changed.until(
                lambda: (
                    self.finished or any(out.end > at for out, at in zip(self.outputs, offsets, strict=False))
                )
            )

    async def hand_over_output(self, stream: Stream) -> None:
        """Send its pid, and then all output that no such stream has had. Meanwhile none is lost."""
        offsets = self._receivers[stream] = [output.start for output in self.outputs]
        self._drop_received()
        try:
            started = {"pid": self.child.pid, "terminal": self._terminal}
            await stream.write(frames.encode(frames.STARTED, 0, json.dumps(started).encode()))
            await self.send_output(stream, offsets, follow=True)
        finally:
            del self._receivers[stream]
            self._drop_received()
        for output in () if self._receivers else self.outputs:
            output.discard()

    def _drop_received(self) -> None:
        for index, output in enumerate(self.outputs):
            output.keep_from(min((offsets[index] for offsets in self._receivers.values()), default=None))

    async def take_input(self, stream: Stream, *, strict: bool = False) -> None:
        """With `strict`, input that has nowhere to go is an error."""
        if strict and self.finished:
            raise Reset(f"process {self.child.pid} has ended", "NotFound")
        decoder = frames.Decoder()
        while data := await stream.read():
            for kind, _, payload in decoder.feed(data):
                if kind == frames.STDIN and strict and self._stdin is None:
                    raise Reset(f"the stdin of process {self.child.pid} is not open", "InvalidArgument")
                if kind == frames.STDIN:
                    await self._write(payload)
                else:
                    await self._control(json.loads(payload))

    def hang_up(self) -> None:
        if self._terminal:  # As when a terminal closes: what ran under `nohup` or `setsid` stays.
            self._signal_session(signal.SIGHUP)
            self.child.signal(signal.SIGKILL)
        else:
            self.child.kill_all()

    async def _control(self, order: Request) -> None:
        if order["signal"] == signal.SIGKILL and self.passive and not self.finished:
            self.child.kill_all()  # After `set -m`, a shell's jobs have process groups of their own.
        elif order["signal"] and not self.finished:
            self.child.signal(order["signal"])
        if order["resize"] and self._terminal:
            self._resize(order["resize"])
            self._signal_session(signal.SIGWINCH)  # gVisor does not.
        if order["close_stdin"]:
            await self._write(b"\x04" if self._terminal else b"")
            if not self._terminal:
                self._close_stdin()

    async def _write(self, data: bytes) -> None:
        await self.changed.until(lambda: not self._writing)
        self._writing = True
        try:
            if self._stdin is not None:
                with suppress(OSError):  # Like a shell's pipe: a program need not read its input.
                    await descriptors.write(self._stdin, data)
        finally:
            self._writing = False
            self.changed.notify()

    def _resize(self, size: list[int]) -> None:
        if self._stdin is not None:
            fcntl.ioctl(self._stdin, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))

    def _signal_session(self, number: int) -> None:
        for pid, session in sessions().items():
            if session == self.child.pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _close_stdin(self) -> None:
        if self._stdin is not None:
            os.close(self._stdin)
            self._stdin = None

    async def _supervise(self, timeout: float | None) -> None:
        if not await self.child.wait(timeout):
            self.timed_out = True
            await _until_ended(self.child.kill_all())
            await self.child.wait()
        if self._shell_pipes:
            self._shell_pipes.close()
        for output in self.outputs:
            output.catch_up()
        self.finished, self.finished_at = True, loop.now()
        self.changed.notify()
        await self.changed.until(lambda: not self._writing)
        self._close_stdin()


class Processes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._background: dict[str, Process] = {}
        self._foreground: set[Process] = set()
        self._used_ids: dict[str, None] = {}

    def passive_pids(self) -> set[int]:
        processes = (*self._background.values(), *self._foreground)
        return {each.child.pid for each in processes if each.passive and not each.finished}

    def is_timing(self) -> bool:
        return any(each.has_timeout and not each.finished for each in self._background.values())

    async def execute(self, stream: Stream, request: Request) -> None:
        process = self._start(request, foreground=True)
        feeding = loop.Task(_until_reset(process, stream))
        self._foreground.add(process)
        try:
            await process.send_output(stream, [0, 0], follow=True)
        finally:
            feeding.cancel()
            self._foreground.remove(process)
            if not process.finished:
                process.hang_up()
            for output in process.outputs:
                output.discard()

    async def start(self, stream: Stream, request: Request) -> None:
        finished = [name for name, process in self._background.items() if process.finished]
        finished.sort(key=lambda name: self._background[name].finished_at)
        for name in finished[: max(0, len(finished) - KEPT_FINISHED)]:
            for output in self._background.pop(name).outputs:
                output.discard()
        self._background[request["id"]] = self._start(request, foreground=False)

    async def read(self, stream: Stream, request: Request) -> None:
        await self._find(request).send_output(stream, request["offsets"], follow=request["follow"])

    async def write(self, stream: Stream, request: Request) -> None:
        await self._find(request).take_input(stream, strict=bool(request.get("pid")))

    async def launch(self, stream: Stream, request: Request) -> None:
        await self.start(stream, request | {"launched": True})
        await self.attach(stream, request)

    async def attach(self, stream: Stream, request: Request) -> None:
        await self._find(request).hand_over_output(stream)

    async def show(self, stream: Stream, request: Request) -> None:
        running = [
            {"pid": each.child.pid} | {key: each.request[key] for key in ("id", "command", "cwd", "env")}
            for each in self._background.values()
            if not each.finished
        ]
        await stream.write(json.dumps({"processes": running}).encode())

    def _start(self, request: Request, *, foreground: bool) -> Process:
        if request["id"] in self._used_ids or (not foreground and request["id"] in self._background):
            raise Reset(f"a process with the id {request['id']!r} was already started", "AlreadyExists")
        process = Process(request, self._context, foreground=foreground)
        self._used_ids[request["id"]] = None
        if len(self._used_ids) > REMEMBERED_IDS:
            del self._used_ids[next(iter(self._used_ids))]
        return process

    def _find(self, request: Request) -> Process:
        if pid := request.get("pid"):
            for each in reversed(self._background.values()):  # Newest first, since pids are used again.
                if each.child.pid == pid:
                    return each
            raise Reset(f"there is no background process with the pid {pid}", "NotFound")
        if process := self._background.get(request["id"]):
            return process
        raise Reset(f"there is no background process {request['id']!r}", "NotFound")


async def _until_ended(pids: set[int]) -> None:
    """Wait for killed processes to end, so that the next command finds their ports and locks free."""
    deadline = loop.now() + DYING_SECONDS
    while loop.now() < deadline and any(entry.pid in pids for entry in lineage.live_processes()):
        await loop.sleep(DYING_POLL_SECONDS)


async def _until_reset(process: Process, stream: Stream) -> None:
    with suppress(Reset):
        await process.take_input(stream)
