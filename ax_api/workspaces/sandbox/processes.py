"""Child processes under one deadline, and the transcript on stdout."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

MAX_OUTPUT = 16_000


class Failed(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def remaining(self, doing: str) -> float:
        if (left := self._end - time.monotonic()) <= 0:
            raise self.passed(doing)
        return left

    def passed(self, doing: str) -> Failed:
        return Failed("BootstrapTimeout", f"AX_BOOTSTRAP_TIMEOUT passed during {doing}")


def say(text: str) -> None:
    if text.strip():
        print(text.rstrip(), flush=True)


def run(command: Sequence[str], folder: str, deadline: Deadline, doing: str) -> tuple[int, str]:
    """The exit code, and the end of what it printed."""
    timeout = deadline.remaining(doing)
    # A file rather than a pipe, which a daemon that the command leaves behind would hold open.
    with tempfile.TemporaryFile(dir="/tmp") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise deadline.passed(doing) from None
        output.seek(max(os.fstat(output.fileno()).st_size - MAX_OUTPUT, 0))
        return code, output.read(MAX_OUTPUT).decode(errors="replace")


def shell(script: str, folder: str, deadline: Deadline) -> tuple[int, str]:
    program = shutil.which("sh") or shutil.which("sh", path="/bin")
    if program is None:
        raise Failed("SetupFailed", "the image has no `sh` to run commands with")
    say(f"$ {script}")
    code, output = run([program, "-c", "--", script], folder, deadline, f"`{script[:200]}`")
    say(output)
    return code, output
