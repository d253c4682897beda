"""Runs a program in a sandbox and collects what it prints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ax_api.resources.control import Control, ending
from substrate.errors import ConnectionLost
from substrate.proto import control_pb2 as pb

GIT = "/.ax/bin/git"
PYTHON = "/.ax/bin/python3"
GIT_ENVIRONMENT = {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": "http:https:git"}
MAX_OUTPUT_BYTES = 256 * 1024
# How long shared work outlives its last waiter: an edited Task leaves, and soon asks for it again.
LINGER_SECONDS = 3.0

_CHUNK = 256 * 1024


class PreparationFailed(Exception):
    """Preparation failed because of the Workspace itself. It is not retried automatically."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Finished(NamedTuple):
    code: int
    timed_out: bool
    stdout: bytes  # Only the end of each, if it is long.
    stderr: bytes


async def execute(control: Control, start: pb.StartProcessRequest, stdin: bytes = b"") -> Finished:
    def inputs() -> Iterator[pb.ExecInput]:
        start.stdin = bool(stdin)
        yield pb.ExecInput(start=start)
        for offset in range(0, len(stdin), _CHUNK):
            last = offset + _CHUNK >= len(stdin)
            yield pb.ExecInput(send=pb.ProcessInput(stdin=stdin[offset : offset + _CHUNK], close_stdin=last))

    stdout = stderr = b""
    stream = control.Exec(inputs())
    with ending(stream):
        async for output in stream:
            if output.HasField("exit"):
                return Finished(output.exit.code, output.exit.timed_out, stdout, stderr)
            stdout = (stdout + output.stdout)[-MAX_OUTPUT_BYTES:]
            stderr = (stderr + output.stderr)[-MAX_OUTPUT_BYTES:]
    raise ConnectionLost(f"{start.command[0]} ended with no exit code")
