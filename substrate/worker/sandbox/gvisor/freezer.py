"""Freezes a gVisor sandbox by signals, without upsetting gVisor's own use of them.

Programs run in stub processes, and make every system call through gVisor's kernel, the sentry. Stopping the
sentry therefore stops all but pure computation. Stubs are stopped only after that, and only those that still
run: gVisor sets a stub up with ptrace and SIGSTOP, and panics if a SIGCONT of ours comes in between.
"""

from __future__ import annotations

import asyncio
import os
import re
import signal
from contextlib import suppress

from substrate.worker.sandbox.process_tree import ProcessTree, children_of, read_proc, send_signal

SETTLE_SECONDS = 0.005
_STATUS = re.compile(rb"\nState:\s(\w).*?\nTracerPid:\s(\d+).*?\nSigPnd:\s(\w+)\nShdPnd:\s(\w+)", re.DOTALL)


class Freezer:
    def __init__(self, processes: ProcessTree) -> None:
        self._processes, self._loop = processes, asyncio.get_running_loop()
        self._freeze: object | None = None  # Stands for the freeze in force.
        self._stopped_stubs: list[int] = []

    def freeze(self) -> None:
        """Any thread may call this."""
        if not self._freeze:
            self._freeze = object()
            send_signal(self._processes.root, signal.SIGSTOP)
            self._loop.call_soon_threadsafe(self._stop_stubs_soon, self._freeze)

    def thaw(self) -> None:
        if self._freeze:
            for pid in (*self._stopped_stubs, self._processes.root):
                send_signal(pid, signal.SIGCONT)
            self.forget()

    def forget(self) -> None:
        """Send no more signals, as when the processes have ended and their ids may be used again."""
        self._freeze, self._stopped_stubs = None, []

    def _stop_stubs_soon(self, freeze: object) -> None:
        self._loop.call_later(SETTLE_SECONDS, self._stop_stubs, freeze)

    def _stop_stubs(self, freeze: object) -> None:
        if freeze is not self._freeze:
            return
        sentry, *others = self._processes.members()
        if not (status := _STATUS.search(read_proc(f"/proc/{sentry}/status"))) or status[1] == b"Z":
            return
        if status[1] != b"T":  # It has not had a core since.
            self._stop_stubs_soon(freeze)
            return
        if running := [pid for pid in others if _may_be_stopped(pid)]:
            # These only make the sentry's system calls. A current gVisor takes one that stops for dead.
            helpers = [pid for pid in children_of(sentry) if len(_threads(pid)) == 1]
            self._stopped_stubs = [pid for pid in running if pid not in helpers]
            for pid in self._stopped_stubs:
                send_signal(pid, signal.SIGSTOP)


def _threads(pid: int) -> list[str]:
    with suppress(OSError):
        return [f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
    return []


def _may_be_stopped(pid: int) -> bool:
    """Whether a stub is running, and none of its threads is traced, stopped or about to be."""
    states = []
    for thread in _threads(pid):
        if not (status := _STATUS.search(read_proc(f"{thread}/status"))):
            return False
        state, tracer, own, shared = status.groups()
        if state in b"Tt" or int(tracer) or (int(own, 16) | int(shared, 16)) >> (signal.SIGSTOP - 1) & 1:
            return False
        states.append(state)
    return b"R" in states or b"D" in states
