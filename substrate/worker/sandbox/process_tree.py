"""The host processes of one sandbox, seen through /proc."""

from __future__ import annotations

import asyncio
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial

from substrate.system import syscalls

PROGRESS_SHARE = 0.1  # An idle gVisor sandbox uses about 3% of a core.
LISTING_SECONDS = 5  # For a process that was being made during a listing.
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class ProcessTree:
    """A process that leads a PID namespace, and all its descendants."""

    def __init__(self, root: int) -> None:
        self.root = root
        self._handle = syscalls.pidfd_open(root)
        self._stopped: list[int] = []
        self._listing: tuple[bytes, float, list[int]] = b"", 0.0, []

    def members(self) -> list[int]:
        if self._stopped:
            return self._stopped
        # A listing reads a file for every thread, so it is reused while no process has been made.
        made, now = read_proc("/proc/loadavg").split()[4], time.monotonic()
        if made != self._listing[0] or now > self._listing[1]:
            found = [self.root]
            for pid in found:
                found += children_of(pid)
            self._listing = made, now + LISTING_SECONDS, found
        return self._listing[2]

    def stop(self) -> None:
        if not self._stopped:
            # The root goes first, so that it starts nothing that the listing would miss.
            send_signal(self.root, signal.SIGSTOP)
            self._stopped = self.members()
            for pid in self._stopped[1:]:
                send_signal(pid, signal.SIGSTOP)

    def resume(self) -> None:
        for pid in reversed(self._stopped):
            send_signal(pid, signal.SIGCONT)
        self._stopped = []

    def cpu_seconds(self) -> float:
        return _cpu_seconds(self.members())

    def runnable(self) -> set[int]:
        """The processes whose main thread is running, or waiting for a core."""
        return {pid for pid in self.members() if _state(f"/proc/{pid}") == b"R"}

    def has_active_thread(self) -> bool:
        """Whether any of the root's threads is running, or waiting for a core or the disk."""
        with suppress(OSError):
            threads = os.listdir(folder := f"/proc/{self.root}/task")
            return any(_state(f"{folder}/{thread}") in (b"R", b"D") for thread in threads)
        return False

    def watch_progress(self) -> Callable[[], bool]:
        """Gives a function that says whether the root has used CPU since, or waits for a core or the disk."""
        used_cpu = watch_cpu(lambda: _cpu_seconds([self.root]))
        return lambda: used_cpu() or self.has_active_thread()

    def forget(self) -> None:
        """Release the handle without waiting, in place of `kill`, for processes that end by themselves."""
        os.close(self._handle)

    def is_killed(self) -> bool:
        """Whether the root is dead or has SIGKILL pending. Its descriptors stay open for a moment."""
        pending = re.search(rb"^ShdPnd:\s*(\w+)", read_proc(f"/proc/{self.root}/status"), re.MULTILINE)
        return pending is None or bool(int(pending[1], 16) >> (signal.SIGKILL - 1) & 1)

    def send_kill(self) -> None:
        with suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self._handle, signal.SIGKILL)

    async def kill(self) -> None:
        """Kill the root and wait for it. It ends only after all the others in its namespace have."""
        self.send_kill()
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._handle, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(self._handle)
            os.close(self._handle)


def watch_cpu(cpu_clock: Callable[[], float]) -> Callable[[], bool]:
    """Gives a function that says whether more than idle CPU was used since its last call. The first says so.

    Reading the clock is slow, and most watches are never asked.
    """
    last: tuple[float, float] | None = None

    def used_cpu() -> bool:
        nonlocal last
        before, last = last, (cpu_clock(), time.monotonic())
        return before is None or last[0] - before[0] > PROGRESS_SHARE * (last[1] - before[1])

    return used_cpu


def private_memory(pid: int) -> int:
    """A process's resident bytes that are neither shared nor a mapped file."""
    pages = read_proc(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * PAGE_BYTES if pages else 0


def lacks_descriptors(pid: int, wanted: int) -> bool:
    with suppress(OSError):
        if limit := re.search(rb"Max open files +(\d+)", read_proc(f"/proc/{pid}/limits")):
            return len(os.listdir(f"/proc/{pid}/fd")) + wanted > int(limit[1])
    return False


def deleted_files(
    pid: int, ignored: Container[str] = (), *, only_writable: bool = False
) -> list[os.stat_result]:
    """The files on disk that a process holds open under a name that is gone. `ignored` are paths in /proc."""
    found = {}
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                name = os.readlink(entry.path)
                if not name.endswith(" (deleted)") or name.startswith("/memfd:") or entry.path in ignored:
                    continue
                if not only_writable or os.lstat(entry.path).st_mode & stat.S_IWUSR:
                    status = entry.stat()
                    found[status.st_dev, status.st_ino] = status
    return list(found.values())


def deleted_bytes(pid: int, ignored: Container[str] = ()) -> int:
    return sum(file.st_blocks * 512 for file in deleted_files(pid, ignored) if not file.st_nlink)


def children_of(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += map(int, read_proc(f"/proc/{pid}/task/{thread}/children").split())
    return found


def send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def machine_is_quiet() -> bool:
    """Whether at most half the cores have something to run right now. The caller counts as one."""
    return _runnable_threads() <= max(1, (os.cpu_count() or 1) // 2)


def is_short_of_cpu() -> bool:
    """Whether more threads could run right now than the machine has cores."""
    return _runnable_threads() > (os.cpu_count() or 1)


def _runnable_threads() -> int:
    fields = read_proc("/proc/loadavg").split()  # None while we are out of descriptors.
    return int(fields[3].partition(b"/")[0]) if fields else 0


def machine_is_busy() -> bool:
    """Whether most cores are in use, which counts as progress for a job with no known process yet."""
    return not machine_is_quiet()


def read_proc(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(partial(os.read, descriptor, 1 << 16), b""))  # /proc gives a page at a time.
        finally:
            os.close(descriptor)
    except OSError:
        return b""  # The process has ended.


def _cpu_seconds(pids: list[int]) -> float:
    total = 0.0
    for pid in pids:
        with suppress(OSError):
            total += time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid(3) returns.
    return total


def _state(folder: str) -> bytes:
    return read_proc(f"{folder}/stat").rpartition(b") ")[2][:1]
