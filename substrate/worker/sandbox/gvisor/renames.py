"""Lets a sandbox rename the folders that it inherited, which the host's overlay would refuse with EXDEV.

gVisor's kernel waits for us at each rename that it makes on the host, and meanwhile changes no other name in
that kept folder. If it is about to move an inherited folder, we first rebuild that in the upper layer.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from snapshot import SnapshotError, copy_up_folder
from substrate.guest import tracing
from substrate.worker.sandbox import SandboxError
from substrate.worker.sandbox.gvisor.seccomp_listener import Call, SeccompListener

log = logging.getLogger(__name__)

NAME_BYTES = 256


def inherits_folders(lowers: Iterable[Path]) -> bool:
    for lower in lowers:
        with os.scandir(lower) as entries:
            if any(entry.is_dir(follow_symlinks=False) for entry in entries):
                return True
    return False


class _Swap(NamedTuple):
    """A descriptor of gVisor's that still leads to a folder from before it was rebuilt."""

    number: int
    old: os.stat_result
    new: int


class Renames:
    """Intercepts a sandbox's renames, and first rebuilds an inherited folder in the upper layer."""

    def __init__(self, pid: int, devices: Set[int], end_sandbox: Callable[[], None]) -> None:
        """`devices` are those of the kept folders."""
        self._pid, self._devices, self._end_sandbox = pid, devices, end_sandbox
        self._loop = asyncio.get_running_loop()
        self._listener: SeccompListener | None = None
        self._work: asyncio.Future[None] | None = None
        self._swaps: list[_Swap] = []
        self._closed = self._paused = False
        self._failure = ""  # Why a folder was left half rebuilt.
        self.has_rebuilt = False

    async def start(self) -> None:
        """Install the seccomp filter. Call it before the sandbox starts or is restored, or it is refused."""
        if tracing.SUPPORTED:
            await asyncio.shield(self._in_thread(self._listen))

    async def pause(self) -> None:
        """Wait for the folder that is being rebuilt, if any, and take no more renames until `resume`."""
        self._paused = True
        self._update_reader()
        if self._work:
            await asyncio.wait([self._work])
        if self._failure:
            raise SandboxError(self._failure)

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._update_reader()

    async def close(self) -> None:
        """Stop intercepting. Once this returns, nothing here touches the kept folders."""
        self._closed = True
        if self._work:
            await asyncio.wait([self._work])
        self._drop_swaps()
        if self._listener:
            self._loop.remove_reader(self._listener.descriptor)
            self._listener.close()

    def _listen(self) -> None:
        self._listener = SeccompListener(self._pid, (tracing.Syscall.RENAMEAT, tracing.Syscall.RENAMEAT2))

    def _in_thread(self, work: Callable[[], None]) -> asyncio.Future[None]:
        """Run `work` in a thread. No call is received meanwhile."""
        self._work = self._loop.run_in_executor(None, work)
        self._work.add_done_callback(lambda _: self._update_reader())
        self._update_reader()
        return self._work

    def _update_reader(self) -> None:
        if not self._listener or self._closed:
            return
        if self._paused or (self._work and not self._work.done()):
            self._loop.remove_reader(self._listener.descriptor)
        else:
            self._loop.add_reader(self._listener.descriptor, self._on_readable, self._listener)

    def _on_readable(self, listener: SeccompListener) -> None:
        try:
            call = listener.receive()
        except EOFError:
            self._loop.remove_reader(listener.descriptor)
            return
        if call and not self._closed and (name := self._moved_folder(call)):
            self._in_thread(lambda: listener.answer(call, self._prepare(listener, call, name)))
        elif call:
            listener.answer(call)

    def _moved_folder(self, call: Call) -> bytes | None:
        """The name of the folder that a rename call moves, or None if it moves something else."""
        with suppress(OSError, OverflowError), open(f"/proc/{self._pid}/mem", "rb", buffering=0) as memory:
            name = os.pread(memory.fileno(), NAME_BYTES, call.arguments[1]).partition(b"\0")[0]
            if name not in (b"", b".", b"..") and b"/" not in name:
                status = os.lstat(b"/proc/%d/fd/%d/%s" % (self._pid, call.arguments[0], name))
                return name if stat.S_ISDIR(status.st_mode) else None
        return None

    def _prepare(self, listener: SeccompListener, call: Call, name: bytes) -> int:
        """Returns the error that the rename must fail with, or 0. It may be repeated."""
        try:
            if not self._swaps:
                self._copy_up(call, name)
            self._swap_descriptors(listener, call)
        except OSError as error:
            self._drop_swaps()
            return error.errno or errno.EIO
        except SnapshotError as error:  # It must not go on, or be saved, with half a folder.
            log.error("ending a sandbox: %s", error)
            self._failure = str(error)
            self._loop.call_soon_threadsafe(self._end_sandbox)
            return errno.EIO
        return 0

    def _copy_up(self, call: Call, name: bytes) -> None:
        held = cache(self._held_folders)

        def on_folder(old: os.stat_result, new: int) -> None:
            self.has_rebuilt = True
            self._swaps += [_Swap(number, old, os.dup(new)) for number in held()[old.st_dev, old.st_ino]]

        parent = os.open(f"/proc/{self._pid}/fd/{call.arguments[0]}", os.O_PATH | os.O_DIRECTORY)
        try:
            if os.fstat(parent).st_dev in self._devices:
                copy_up_folder(parent, name, on_folder, lambda: not self._closed)
        finally:
            os.close(parent)

    def _held_folders(self) -> defaultdict[tuple[int, int], list[int]]:
        held = defaultdict(list)
        for number in map(int, os.listdir(f"/proc/{self._pid}/fd")):
            if (status := self._status_of(number)) and stat.S_ISDIR(status.st_mode):
                held[status.st_dev, status.st_ino].append(number)
        return held

    def _swap_descriptors(self, listener: SeccompListener, call: Call) -> None:
        """Point gVisor's descriptors at the rebuilt folders, so that working directories survive."""
        while self._swaps:
            number, old, new = self._swaps[-1]
            still_held = (status := self._status_of(number)) and os.path.samestat(status, old)
            if still_held and not listener.replace_descriptor(call, number, new):
                return  # The call will come again.
            os.close(self._swaps.pop().new)

    def _status_of(self, number: int) -> os.stat_result | None:
        with suppress(FileNotFoundError):
            return os.stat(f"/proc/{self._pid}/fd/{number}")
        return None

    def _drop_swaps(self) -> None:
        while self._swaps:
            os.close(self._swaps.pop().new)
