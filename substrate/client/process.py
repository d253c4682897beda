"""Processes in a sandbox: one in the foreground, or in the background with its output kept by offset."""

from __future__ import annotations

import signal
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

from substrate.client import arguments
from substrate.client.arguments import Data, Duration
from substrate.client.link import Link, sending
from substrate.client.results import ExecResult, Output
from substrate.errors import ConnectionLost, Timeout
from substrate.model.units import parse_size
from substrate.proto import control_pb2 as pb

MAX_OUTPUT = 64 * 2**20

OnOutput = Callable[[bytes], object] | None
Until = Callable[[], bool] | None


class Capture:
    """Keeps the first `limit` bytes of one output stream, and passes all of it to a listener."""

    def __init__(self, limit: int | str = MAX_OUTPUT, listener: OnOutput = None) -> None:
        self.data = bytearray()
        self.truncated = False
        self._limit = parse_size(limit)
        self._listener = listener

    def add(self, data: bytes) -> None:
        room = self._limit - len(self.data)
        self.data += data[:room]
        self.truncated |= len(data) > room
        if self._listener and data:
            self._listener(data)


class Transcript:
    """Both streams of a process and its end, put together from its messages."""

    def __init__(
        self, stdout: Capture, stderr: Capture, stdout_offset: int = 0, stderr_offset: int = 0
    ) -> None:
        self.streams = {"stdout": stdout, "stderr": stderr}
        self.offsets = {"stdout": stdout_offset, "stderr": stderr_offset}
        self.exit: pb.ProcessExit | None = None

    async def read(self, messages: AsyncGenerator[pb.ProcessOutput, None], until: Until = None) -> bool:
        """Add the messages. Returns whether the process has ended, or as soon as `until()` is true."""
        async with aclosing(messages):
            async for message in messages:
                self._add(message)
                if until and until():
                    return True
        return self.exit is not None

    def _add(self, message: pb.ProcessOutput) -> None:
        kind = message.WhichOneof("output")
        if kind == "exit":
            self.exit = message.exit
        elif kind:
            data = getattr(message, kind)
            self.streams[kind].truncated |= message.offset > self.offsets[kind]
            self.offsets[kind] = message.offset + len(data)
            self.streams[kind].add(data)

    def output(self) -> Output:
        stdout, stderr = self.streams.values()
        return Output(
            bytes(stdout.data),
            bytes(stderr.data),
            self.offsets["stdout"],
            self.offsets["stderr"],
            exit_code=self.exit.code if self.exit else None,
            timed_out=bool(self.exit and self.exit.timed_out),
            truncated=stdout.truncated or stderr.truncated,
        )

    def result(self) -> ExecResult:
        output = self.output()
        if output.exit_code is None:
            raise ConnectionLost("the process's output stopped before it ended")
        return ExecResult(output.exit_code, output.stdout, output.stderr, output.timed_out, output.truncated)


async def execute(
    link: Link, start: pb.StartProcessRequest, stdin: Data | None, transcript: Transcript
) -> ExecResult:
    start.actor.CopyFrom(link.ref)
    start.stdin = stdin is not None
    if stdin is None:
        await transcript.read(link.stream("Exec", [pb.ExecInput(start=start)]))
    else:
        # A process must not take the failure of its input for the end of it.
        kill = pb.ExecInput(send=pb.ProcessInput(signal=signal.SIGKILL))
        with sending(_exec_inputs(start, arguments.chunks(stdin, "stdin")), on_failure=[kill]) as requests:
            await transcript.read(link.stream("Exec", requests))
    return transcript.result()


def _exec_inputs(start: pb.StartProcessRequest, stdin: Iterator[bytes]) -> Iterator[pb.ExecInput]:
    yield pb.ExecInput(start=start)
    for chunk in stdin:
        yield pb.ExecInput(send=pb.ProcessInput(stdin=chunk))
    yield pb.ExecInput(send=pb.ProcessInput(close_stdin=True))


class Process:
    """A background process. It and its output last across suspends, and a fork has its own copy."""

    _pid = 0  # Stands for the id. A handle that an earlier release pickled has none.

    def __init__(self, link: Link, id: str, pid: int = 0) -> None:
        self._link = link
        self.id, self._pid = id, pid

    def __repr__(self) -> str:
        return f"<Process {self.id or self._pid} in {self._link}>"

    async def read(self, stdout_offset: int = 0, stderr_offset: int = 0) -> Output:
        """What it has printed from these offsets on, without waiting for more."""
        transcript = Transcript(
            Capture(),
            Capture(),
            arguments.whole_number(stdout_offset, "stdout_offset", least=0, most=2**62),
            arguments.whole_number(stderr_offset, "stderr_offset", least=0, most=2**62),
        )
        await transcript.read(self._messages(transcript, follow=False))
        return transcript.output()

    async def wait(
        self,
        timeout: Duration | None = None,
        *,
        on_stdout: OnOutput = None,
        on_stderr: OnOutput = None,
        max_output: int | str = MAX_OUTPUT,
    ) -> ExecResult:
        """Its result. After `timeout` this raises `Timeout`, and the process runs on."""
        transcript = Transcript(Capture(max_output, on_stdout), Capture(max_output, on_stderr))
        limit, started = arguments.seconds(timeout, "timeout") or None, time.monotonic()
        try:
            await transcript.read(self._messages(transcript, follow=True, timeout=limit))
        except (Timeout, ConnectionLost):
            # The server may cancel the call a moment before this side sees its deadline.
            if limit is None or time.monotonic() - started < limit - 0.05:
                raise
            raise Timeout(f"process {self.id} is still running after {timeout}") from None
        return transcript.result()

    def consume(self) -> AsyncGenerator[pb.ProcessOutput, None]:
        """Its pid, then its output from where the last such call stopped, then its exit. None is kept."""
        return self._link.stream("ReadProcess", pb.ReadProcessRequest(process=self._ref(), consume=True))

    async def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal."""
        await self._send(pb.ProcessInput(resize=arguments.terminal_size((rows, columns))))

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Write to its stdin, and with `close` end that. It must have been started with `stdin=True`."""
        for chunk in arguments.chunks(data, "data"):
            await self._send(pb.ProcessInput(stdin=chunk))
        if close:
            await self._send(pb.ProcessInput(close_stdin=True))

    async def signal(self, number: int = signal.SIGTERM) -> None:
        """Signal its process group."""
        await self._send(pb.ProcessInput(signal=arguments.whole_number(number, "the signal", most=64)))

    async def _attend(self, transcript: Transcript, seconds: float | None, until: Until = None) -> bool:
        """Extend `transcript` until the process ends or `until()`. False after `seconds` of running time."""
        return await transcript.read(self._messages(transcript, follow=True, hold=seconds), until)

    def _messages(
        self, transcript: Transcript, *, follow: bool, timeout: float | None = None, hold: float | None = None
    ) -> AsyncGenerator[pb.ProcessOutput, None]:
        request = pb.ReadProcessRequest(
            process=self._ref(),
            stdout_offset=transcript.offsets["stdout"],
            stderr_offset=transcript.offsets["stderr"],
            follow=follow,
            hold_seconds=hold or 0,
        )
        return self._link.stream("ReadProcess", request, timeout)

    async def _send(self, message: pb.ProcessInput) -> None:
        await self._link.call("WriteProcess", pb.WriteProcessRequest(process=self._ref(), send=message))

    def _ref(self) -> pb.ProcessRef:
        return pb.ProcessRef(actor=self._link.ref, id=self.id, pid=self._pid)
