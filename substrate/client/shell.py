"""A shell whose folder, variables and functions last from one command to the next."""

from __future__ import annotations

import hashlib
import itertools
import secrets
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from substrate.client import arguments, files, shell_protocol
from substrate.client.arguments import Duration
from substrate.client.link import Link
from substrate.client.process import MAX_OUTPUT, Capture, OnOutput, Process, Transcript, Until, execute
from substrate.client.results import Output, ShellResult
from substrate.client.shell_protocol import Framed
from substrate.errors import AlreadyExists, ConnectionLost, Error, NotFound, StartFailed
from substrate.model.names import check_name
from substrate.proto import control_pb2 as pb

INTERRUPT_ATTEMPTS = 3
INTERRUPT_GRACE = 1.5
REATTACH_SECONDS = 0.25
KILLED = 128 + signal.SIGKILL


class Shell:
    """A persistent shell, started by its first command. Any handle of its actor or fork finds it by name."""

    def __init__(self, link: Link, name: str, user: str = "") -> None:
        self.name = check_name(arguments.text(name, "the shell's name"), "the shell's name")
        self._link, self._user = link, user
        # Each user has its own shell of a name. No name has a dot.
        self._key = f"{name}.{hashlib.sha256(user.encode()).hexdigest()[:12]}" if user else name
        self._lock = link.transport.new_lock()
        self._pid_file = f"/tmp/.ax-shell-{self._key}"
        self._process: Process | None = None  # The shell of the last command.
        self._offsets = (0, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shell, (self._link, self.name, self._user)

    def __repr__(self) -> str:
        return f"<Shell {self.name} in {self._link}>"

    async def run(
        self,
        command: str,
        timeout: Duration | None = None,
        *,
        on_stdout: OnOutput = None,
        on_stderr: OnOutput = None,
        max_output: int | str = MAX_OUTPUT,
    ) -> ShellResult:
        """Run `command` with an empty stdin. A time-out kills what it started and keeps the shell."""
        nonce = secrets.token_hex(12)
        script = shell_protocol.frame(arguments.text(command, "a shell's command"), nonce)
        limit = arguments.seconds(timeout, "timeout") or None
        stdout = Framed(nonce, Capture(max_output, on_stdout))
        stderr = Framed(nonce, Capture(max_output, on_stderr))

        def ended() -> bool:
            return stdout.status is not None and stderr.status is not None

        async with self._lock:
            process, self._process = self._process, None
            transcript, in_time = Transcript(stdout, stderr, *self._offsets), None
            if process:
                async with self._interrupting(process, nonce):
                    in_time = await self._run_in_last(process, script, transcript, limit, ended)
            if not process or in_time is None:
                process = await self._find()
                transcript = Transcript(stdout, stderr, *self._offsets)
                async with self._interrupting(process, nonce):
                    await process.write(shell_protocol.definitions(self._pid_file, self._link.id) + script)
                    in_time = await process._attend(transcript, limit, ended)
            if not in_time:
                for _ in range(INTERRUPT_ATTEMPTS):
                    await self._interrupt(process, nonce)
                    if await process._attend(transcript, INTERRUPT_GRACE, ended):
                        break
                else:
                    await process.signal(signal.SIGKILL)
                    await process._attend(transcript, None)
            self._process = None if transcript.exit else process
            self._offsets = transcript.offsets["stdout"], transcript.offsets["stderr"]
        return self._result(stdout, stderr, transcript.exit, timed_out=not in_time)

    async def close(self) -> None:
        """End the shell and its jobs. A later command starts a new one."""
        async with self._lock:
            process = await self._find()
            self._process = None
            await process.signal(signal.SIGKILL)
            await process._attend(Transcript(Capture(0), Capture(0), *self._offsets), None)

    async def _run_in_last(
        self, process: Process, script: str, transcript: Transcript, limit: float | None, ended: Until
    ) -> bool | None:
        """Run the script in the last command's shell. Says whether it ended in time, or None if not sent.

        The call that follows the output starts one byte back, and the script is sent once that byte has come
        on both streams. It never does if a rollback or a boot has left the shell of this id with less output.
        """
        seconds, unseen = min(limit or REATTACH_SECONDS, REATTACH_SECONDS), set(transcript.offsets)
        transcript.offsets = {stream: max(offset - 1, 0) for stream, offset in transcript.offsets.items()}

        async def after_sending() -> AsyncGenerator[pb.ProcessOutput, None]:
            async with aclosing(process._messages(transcript, follow=True, hold=seconds)) as messages:
                async for message in messages:
                    if not unseen:
                        yield message
                    elif (stream := message.WhichOneof("output")) == "exit":
                        raise self._ended_early(message.exit.code)
                    elif stream in transcript.offsets:
                        transcript.offsets[stream] = message.offset + len(getattr(message, stream))
                        unseen.discard(stream)
                        if not unseen:
                            await process.write(script)

        try:
            in_time = await transcript.read(after_sending(), ended)
        except NotFound:
            if not unseen:
                raise
        if unseen:
            return None
        if in_time or limit == seconds:
            return in_time
        return await process._attend(transcript, limit and limit - seconds, ended)

    @asynccontextmanager
    async def _interrupting(self, process: Process, nonce: str) -> AsyncIterator[None]:
        """Interrupt the command if its caller is interrupted."""
        try:
            yield
        except Error:
            raise
        except BaseException:
            with suppress(Error):
                await self._interrupt(process, nonce)
            raise

    async def _find(self) -> Process:
        """Find or start the shell, a numbered process. An id starts only one, so all handles agree on it."""
        number_file = f"{self._pid_file}.number"
        try:
            first = int(b"".join([chunk async for chunk in files.read(self._link, number_file)]))
        except (NotFound, ValueError):
            first = 0
        programs = list(shell_protocol.PROGRAMS)
        for number in itertools.count(first):
            process = Process(self._link, f"shell-{self._key}-{number}")
            command = shell_protocol.launcher(programs[0], number, number_file)
            request = pb.StartProcessRequest(
                actor=self._link.ref,
                id=process.id,
                command=command,
                stdin=True,
                passive=True,
                user=self._user,
            )
            ours = False
            with suppress(AlreadyExists):
                await self._link.call("StartProcess", request)
                ours = True
            with suppress(NotFound):  # It ended so long ago that its output is gone.
                output = await _first_output(process)
                if output.exit_code is None:
                    self._offsets = output.stdout_offset, output.stderr_offset
                    break
                if ours and output.exit_code != KILLED and not output.stdout_offset:
                    del programs[0]
                    if not programs:
                        raise StartFailed(
                            f"cannot start a shell: {output.stderr.decode(errors='replace').strip()}"
                        )
        return process

    async def _interrupt(self, process: Process, nonce: str) -> None:
        start = arguments.process_request(
            shell_protocol.interrupter(self._pid_file), "/", None, 10, self._user
        )
        await execute(self._link, start, None, Transcript(Capture(0), Capture(0)))
        await process.write(shell_protocol.after_interrupt(nonce))

    def _ended_early(self, code: int) -> ConnectionLost:
        return ConnectionLost(
            f"shell {self.name} ended with code {code} before this command began; the next starts a new shell"
        )

    def _result(
        self, stdout: Framed, stderr: Framed, exit: pb.ProcessExit | None, timed_out: bool
    ) -> ShellResult:
        if timed_out:
            code = KILLED
        elif stdout.status is not None:
            code = stdout.status
        elif exit is None:
            raise ConnectionLost(f"the output of shell {self.name} stopped before the command ended")
        elif stdout.began or stdout.truncated:
            code = exit.code
        else:
            raise self._ended_early(exit.code)
        stdout.flush()
        stderr.flush()
        return ShellResult(
            code,
            bytes(stdout.inner.data),
            bytes(stderr.inner.data),
            timed_out,
            truncated=any(part.truncated for part in (stdout, stderr, stdout.inner, stderr.inner)),
            shell_exited=exit is not None,
        )


async def _first_output(process: Process) -> Output:
    """All that a shell has printed, once it has either answered or failed to start."""
    transcript = Transcript(Capture(0), Capture())
    await transcript.read(process._messages(transcript, follow=False))
    if not transcript.exit and not transcript.offsets["stdout"]:
        await process.write(shell_protocol.PROBE)
        await process._attend(transcript, None, lambda: transcript.offsets["stdout"] > 0)
    return transcript.output()
