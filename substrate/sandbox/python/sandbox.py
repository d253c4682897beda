"""One activation of a Python actor, as the worker sees it."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from snapshot import Checkout
from substrate import syscalls
from substrate.logs import LogFiles
from substrate.sandbox import mounts
from substrate.sandbox.process_tree import ProcessTree, deleted_bytes, private_memory
from substrate.sandbox.python import kernel
from substrate.sandbox.python.greeting import Output, greet, socket_pair
from substrate.specs import WORKSPACE

STATE_FILE = "state"
COPY_INLINE_BYTES = 1 << 20


class PythonSandbox:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self._logs: LogFiles | None = None
        self._old_state: int | None = None
        self._resources = ExitStack()

    async def run(self, fork: Callable[[list[int]], Awaitable[None]]) -> None:
        """`fork` hands descriptors to a template. After a failure, nothing is left to destroy."""
        with ExitStack() as kept:
            with ExitStack() as given:
                self.channel, guests_end = socket_pair(socket.SOCK_STREAM)
                kept.enter_context(self.channel)
                given.enter_context(guests_end)
                self._output = Output(self._log)
                kept.callback(self._output.close)
                given.callback(os.close, self._output.writing_end)
                given.callback(os.close, workspace := self._mount_workspace())
                self._new_state = syscalls.memfd_create(STATE_FILE)
                kept.callback(os.close, self._new_state)
                descriptors = [guests_end.fileno(), self._output.writing_end, workspace, self._new_state]
                if self._checkout.ram_dir:
                    self._old_state = os.open(f"{self._checkout.ram_dir}/{STATE_FILE}", os.O_RDONLY)
                    kept.callback(os.close, self._old_state)
                    descriptors.append(self._old_state)
                await fork(descriptors)
            self._processes: ProcessTree = await greet(self.channel, self._output, "unpickle its state")
            self._resources = kept.pop_all()

    async def save(self, ram_dir: Path) -> None:
        """The guest has pickled its state at the barrier, unless that is still what it woke with."""
        self._processes.stop()
        self._output.drain()
        source = self._new_state
        if self._old_state is not None and not os.fstat(source).st_size:
            source = self._old_state
        size, target = os.fstat(source).st_size, f"{ram_dir}/{STATE_FILE}"
        if size <= COPY_INLINE_BYTES:
            _copy(source, size, target)
        else:
            await asyncio.to_thread(_copy, source, size, target)
        os.ftruncate(self._new_state, 0)

    async def proceed(self) -> None:
        self._processes.resume()

    def freeze(self) -> None:
        self._processes.stop()

    def thaw(self) -> None:
        self._processes.resume()

    async def is_busy(self) -> bool:
        return False  # It works only for calls, and a call holds its actor in the slot.

    def memory(self) -> int:
        """Mapped files are left out, as they are for a gVisor sandbox."""
        return sum(map(private_memory, self._processes.members()))

    def process_count(self) -> int:
        return len(self._processes.members())

    def deleted_bytes(self) -> int:
        return sum(map(deleted_bytes, self._processes.members()))

    def last_words(self) -> str:
        return self._output.last_words()

    def kill(self) -> None:
        self._processes.doom()

    async def destroy(self) -> None:
        with self._resources:
            self._output.close()
            await self._processes.kill()

    def _mount_workspace(self) -> int:
        layer = self._checkout.layers[WORKSPACE]
        if not layer.lowers:
            return kernel.detached_mount(bytes(layer.upper))
        mounts.mount_overlay(layer.upper, layer.lowers, layer.upper, layer.work)
        try:
            return kernel.detached_mount(bytes(layer.upper))
        finally:
            mounts.unmount(layer.upper)

    def _log(self, data: bytes) -> None:
        with suppress(OSError):  # A full disk costs log lines, not the actor.
            self._logs = self._logs or LogFiles(self._checkout.logs_dir)
            self._logs.append(data)


def _copy(source: int, size: int, target: str) -> None:
    descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        done = 0
        while done < size:
            if not (sent := os.sendfile(descriptor, source, done, size - done)):
                raise OSError("the actor's state shrank while it was being saved")
            done += sent
    finally:
        os.close(descriptor)
