"""One activation of a Python actor, as the worker sees it."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from snapshot import Checkout, Layer
from snapshot.content.walk import remove_tree
from substrate.model.specs import WORKSPACE
from substrate.system import syscalls
from substrate.worker.sandbox import SandboxError, Unsaveable, mounts
from substrate.worker.sandbox.log_files import LogFiles
from substrate.worker.sandbox.process_tree import ProcessTree, deleted_bytes, machine_is_busy, private_memory
from substrate.worker.sandbox.python import kernel
from substrate.worker.sandbox.python.guest.state import Outcome
from substrate.worker.sandbox.python.handshake import Output, handshake, socket_pair

STATE_FILE = "state"
COPY_INLINE_BYTES = 1 << 20
KERNEL_BYTES = 1 << 20  # Its namespaces, mounts and page tables.
MAX_REASON_BYTES = 2000
LOADING = "unpickle its state"


Fork = Callable[[list[int]], Awaitable[None]]  # Hands descriptors to a template.


class PythonSandbox:
    """The `Sandbox` of the python class: one fork of a template."""

    def __init__(self, checkout: Checkout, fork: Fork) -> None:
        self._checkout, self._fork = checkout, fork
        self._logs: LogFiles | None = None
        self._old_state: int | None = None
        self._trial_channel: socket.socket | None = None
        self._resources = ExitStack()

    async def run(self) -> None:
        """Fork the process and wait until it has loaded its state. A failure leaves nothing to destroy."""
        with ExitStack() as kept:
            if self._checkout.ram_dir:
                self._old_state = os.open(f"{self._checkout.ram_dir}/{STATE_FILE}", os.O_RDONLY)
                kept.callback(os.close, self._old_state)
            layer = self._checkout.layers[WORKSPACE]
            self.channel, self._output, self._new_state = await self._activate(
                kept, layer, self._old_state, self._log
            )
            self._processes: ProcessTree = await handshake(self.channel, self._output, LOADING)
            self._resources = kept.pop_all()

    async def prepare_save(self, ram_dir: Path) -> None:
        pass  # Its pause is the guest's pickling.

    async def save(self, ram_dir: Path) -> None:
        """Store the state that the guest pickled at the barrier, unless it is unchanged since the wake."""
        self._processes.stop()
        self._output.drain()
        source, target = self._new_state, f"{ram_dir}/{STATE_FILE}"
        size = os.fstat(source).st_size - 1
        (outcome,) = os.pread(source, 1, size)
        if outcome == Outcome.FAILED:
            raise Unsaveable(os.pread(source, min(size, MAX_REASON_BYTES), 0).decode(errors="replace"))
        if self._old_state is not None and not size:
            source, size = self._old_state, os.fstat(self._old_state).st_size
        if size <= COPY_INLINE_BYTES:
            _copy(source, size, target)
        else:
            await asyncio.to_thread(_copy, source, size, target)
        os.ftruncate(self._new_state, 0)
        if outcome != Outcome.SURE_TO_LOAD:
            await self._try_waking(ram_dir)

    async def proceed(self) -> None:
        self._processes.resume()

    def freeze(self) -> None:
        self._processes.stop()

    def thaw(self) -> None:
        self._processes.resume()

    async def quiesce_files(self) -> None:
        pass  # Only its own processes change them.

    def cpu_seconds(self) -> float:
        return self._processes.cpu_seconds()

    def runnable(self) -> set[int]:
        return self._processes.runnable()

    def has_active_thread(self) -> bool:
        return self._processes.has_active_thread()

    def watch_progress(self) -> Callable[[], bool]:
        own = self._processes.watch_progress()
        return lambda: own() or (self._trial_channel is not None and machine_is_busy())

    def memory(self) -> int:
        """The bytes in use. Mapped files are left out, as they are for a gVisor sandbox."""
        return sum(map(private_memory, self._processes.members()))

    def overhead(self) -> int:
        return KERNEL_BYTES

    def process_count(self) -> int:
        return len(self._processes.members())

    def deleted_bytes(self) -> int:
        return sum(map(deleted_bytes, self._processes.members()))

    def root_bytes(self) -> int:
        return 0

    def error_output(self) -> str:
        return self._output.error_output()

    def kill(self) -> None:
        self._processes.send_kill()
        if channel := self._trial_channel:  # `handshake` then ends the trial's process.
            with suppress(OSError):  # From another thread, it may just have been closed.
                channel.shutdown(socket.SHUT_RDWR)

    async def destroy(self) -> None:
        with self._resources:
            self._output.close()
            await self._processes.kill()

    async def _try_waking(self, ram_dir: Path) -> None:
        """Load the saved state in a new process, as a wake would. What that does to any file is discarded."""
        live, folder = self._checkout.layers[WORKSPACE], ram_dir / "trial"
        layer = Layer([live.upper, *live.lowers], folder / "upper", folder / "work")
        layer.upper.mkdir(parents=True)
        try:
            with ExitStack() as kept, open(ram_dir / STATE_FILE, "rb") as state:
                channel, output, _ = await self._activate(kept, layer, state.fileno(), lambda _: None)
                self._trial_channel = channel
                try:
                    processes = await handshake(channel, output, LOADING)
                except SandboxError as error:
                    raise Unsaveable(f"it would not wake again: {error}") from None
                finally:
                    self._trial_channel = None
                await processes.kill()
        finally:
            await asyncio.to_thread(remove_tree, folder)

    async def _activate(
        self, kept: ExitStack, layer: Layer, state: int | None, log: Callable[[bytes], None]
    ) -> tuple[socket.socket, Output, int]:
        """Request a fork. Returns its channel, its output and the file for its state, which `kept` closes."""
        with ExitStack() as given:
            channel, guests_end = socket_pair(socket.SOCK_STREAM)
            kept.enter_context(channel)
            given.enter_context(guests_end)
            output = Output(log)
            kept.callback(output.close)
            given.callback(os.close, output.writing_end)
            given.callback(os.close, workspace := _mount(layer))
            kept.callback(os.close, new_state := syscalls.memfd_create(STATE_FILE))
            descriptors = [guests_end.fileno(), output.writing_end, workspace, new_state]
            await self._fork(descriptors if state is None else [*descriptors, state])
        return channel, output, new_state

    def _log(self, data: bytes) -> None:
        with suppress(OSError):  # A full disk costs log lines, not the actor.
            self._logs = self._logs or LogFiles(self._checkout.logs_dir)
            self._logs.append(data)


def _mount(layer: Layer) -> int:
    if not layer.lowers:
        return kernel.detached_mount(bytes(layer.upper))
    mounts.mount_overlay(layer.upper, layer.lowers, layer.upper, layer.work)
    try:
        return kernel.detached_mount(bytes(layer.upper))
    finally:
        mounts.unmount(layer.upper)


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
