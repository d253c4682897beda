"""Starts processes that ignore the terminal's Ctrl-C but end with their parent, and ends processes."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

# A watcher in the server's process group waits for the end of a pipe that only we hold. The kernel's
# parent-death signal will not do: it fires when the starting *thread* ends, and reaches one process.
_WATCH_THEN_EXEC = 'exec 9<&0 </dev/null; (read -r _ <&9; kill -s KILL 0) & exec "$@" 9<&-'
_FIRST_FREE_DESCRIPTOR = 10  # That shell uses lower ones.


class ChildProcess:
    """A running command in its own session, with its output appended to `log`."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        cwd: Path,
        env: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        self._log = log
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCH_THEN_EXEC, "ax-child", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env=env,
                pass_fds=descriptors,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def running(self) -> bool:
        return self._process.poll() is None

    def last_output(self) -> str:
        with self._log.open(errors="replace") as log:
            log.seek(self._log_start)
            return "".join(log.readlines()[-6:]).strip()

    def stop(self, grace: float) -> None:
        """Send SIGTERM, wait up to `grace` seconds, then kill all that is left of its process group."""
        self._process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        # The watcher is still in the group, so its id cannot have been reused.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.communicate()


@contextlib.contextmanager
def inheritable(*files: socket.socket | int) -> Iterator[list[int]]:
    """Copies of the descriptors, for a `ChildProcess` that is started in the block."""
    with contextlib.ExitStack() as cleanup:
        descriptors = []
        for each in files:
            descriptors.append(fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE_DESCRIPTOR))
            cleanup.callback(os.close, descriptors[-1])
        yield descriptors


def signal_all(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)  # psutil checks that the id has not been reused.


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        # A killed process shows as a zombie while its other threads still hold its files and locks.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    return False


def wait_for_end(processes: list[psutil.Process], seconds: float) -> list[psutil.Process]:
    """Wait for the processes to end, and return those that have not."""
    deadline = time.monotonic() + seconds
    while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return processes
