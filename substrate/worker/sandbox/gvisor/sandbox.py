"""One gVisor sandbox: created ahead of time, then given an actor's files and RAM."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from snapshot import Checkout
from substrate.guest import frames
from substrate.images import Image, image_folders
from substrate.system.background import Background
from substrate.worker.sandbox import HoldsDeletedFiles, SandboxError, Unsaveable, mounts, process_tree
from substrate.worker.sandbox.admission import Admission, image_bytes
from substrate.worker.sandbox.cgroups import CpuLimits, lower_priority
from substrate.worker.sandbox.gvisor import defects, deleted_files, filestores, pages_file
from substrate.worker.sandbox.gvisor.control_socket import CurrentContainer
from substrate.worker.sandbox.gvisor.freezer import Freezer
from substrate.worker.sandbox.gvisor.kernel_memory import KernelMemory
from substrate.worker.sandbox.gvisor.layout import Layout
from substrate.worker.sandbox.gvisor.renames import Renames, inherits_folders
from substrate.worker.sandbox.gvisor.runsc import Container, DeletedFilesError, find_memory_file
from substrate.worker.sandbox.process_tree import (
    ProcessTree,
    deleted_bytes,
    lacks_descriptors,
    machine_is_busy,
    private_memory,
)

log = logging.getLogger(__name__)

FREE_DESCRIPTORS = 128  # With none, gVisor cannot even take our call.
OWN_COST = 65 << 20  # Creating, saving or restoring an empty sandbox takes as long as this much memory.
HELPER_BYTES = 10 << 20  # Its other processes, and the host kernel's memory for them all.


class GvisorSandbox:
    """The `Sandbox` of the gvisor class. `create` needs no actor; `run` then boots or restores one."""

    def __init__(
        self, container: Container, slot: Path, layout: Layout, image: Image, admission: Admission
    ) -> None:
        self.layout, self._admission = layout, admission
        self._container, self._slot, self._image = container, slot, image
        self._processes: ProcessTree | None = None
        self._memory_file: str | None = None
        self._filestores: frozenset[str] = frozenset()
        self._kernel_memory = KernelMemory(lambda: private_memory(self._tree.root))
        self._paused = self._confined = self._preparing = False
        self._saved_bytes = 0  # The pages of the last image that it was saved to or restored from.
        self._renames: Renames | None = None
        self._loading_bytes = 0  # Its pages, for as long as some are still being loaded.
        self._background = Background()
        self._cleanup = AsyncExitStack()

    def on_destroy(self, callback: Callable[[], object]) -> None:
        self._cleanup.callback(callback)

    async def create(self, root: Path, tools: Path, tmp: Path, cgroups: CpuLimits | None) -> None:
        """`tmp` is a free path on the node's disk, for a folder that is needed meanwhile."""
        self._slot.mkdir()
        self.on_destroy(lambda: shutil.rmtree(self._slot))
        for layer in self.layout.layers:
            self.layout.folder(self._slot, layer).mkdir(parents=True, exist_ok=True)
        (self._slot / "empty").mkdir()
        configuration = self.layout.configuration(
            self._slot,
            root,
            tools,
            tmp if self.layout.has_filestores else None,
            emulates_setuid=self._container.emulates_setuid,
        )
        (self._slot / "config.json").write_text(json.dumps(configuration))
        self.channel, guests_end = socket.socketpair()
        self.on_destroy(self.channel.close)
        for end in (self.channel, guests_end):  # gVisor reads no more at once than its own end may send.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, frames.OVERDRAFT)
        self._errors, errors = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.on_destroy(lambda: os.close(self._errors))
        try:
            tmp.mkdir()
            async with self._admission.permit(OWN_COST, machine_is_busy):
                self._processes = ProcessTree(await self._container.create(guests_end, errors))
            self._freezer = Freezer(self._processes)
            self._filestores = filestores.find(self._tree.root)
            await asyncio.to_thread(lower_priority, self._tree.members(), cgroups)
            await self._container.add_outside_addresses()
        except (SandboxError, ProcessLookupError) as error:
            raise SandboxError(f"{error}. {self.error_output()}") from None
        finally:
            guests_end.close()
            os.close(errors)
            shutil.rmtree(tmp, ignore_errors=True)

    def is_alive(self) -> bool:
        try:
            return self.channel.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK) != b""
        except BlockingIOError:
            return not self._tree.is_killed()

    def limit_cpu(self, limits: CpuLimits, cores: float) -> None:
        self.on_destroy(limits.confine(self._tree.members(), cores).rmdir)
        self._confined = True

    async def run(self, checkout: Checkout, ipv6_addresses: set[str]) -> None:
        """Boot or restore it. The addresses become local, so that the guest can listen on them."""
        self._container.ipv6_addresses = sorted(ipv6_addresses)
        self._started_ns = time.time_ns()
        for path in self.layout.layers:
            self._attach(path, checkout)
        if inherits_folders(lower for path in self.layout.layers for lower in self._lowers(path, checkout)):
            await self._watch_renames()
        async with AsyncExitStack() as permit:
            size = OWN_COST + image_bytes(checkout.ram_dir)
            await permit.enter_async_context(self._admission.permit(size, self.watch_progress()))
            if checkout.ram_dir:
                await self._restore(checkout.ram_dir)
            else:
                await self._container.start()
            if isinstance(self._container, CurrentContainer) and self._container.bytes_loaded_later:
                assert checkout.ram_dir
                self._loading_bytes = filestores.memory_part(
                    checkout.ram_dir, self._container.bytes_loaded_later
                )
                self._background.start(self._finish_loading(self._container, permit.pop_all()))

    async def prepare_save(self, ram_dir: Path) -> None:
        expected = self._page_bytes() + self.root_bytes()
        expected = min(self._saved_bytes or expected, expected)  # An image leaves out pages of zeros.
        if expected >= pages_file.LEAST_PREALLOCATED:
            self._preparing = True
            try:
                await self._container.prepare_checkpoint(ram_dir, expected)
            finally:
                self._preparing = False

    async def save(self, ram_dir: Path) -> None:
        if lacks_descriptors(self._tree.root, FREE_DESCRIPTORS):
            raise Unsaveable("it holds as many files open as the node's `ulimit -Hn` allows. Close some")
        if deleted_files.are_too_large(self._deleted_files()):
            raise self._refusal_over_deleted_files()
        await self._checkpoint(ram_dir)
        if deleted_files.would_split_a_hard_link(self._deleted_files(only_writable=True)):
            raise self._refusal_over_deleted_files()
        await asyncio.to_thread(defects.repair_new_image, ram_dir)

    async def _restore(self, ram_dir: Path) -> None:
        if not defects.is_repaired(ram_dir):
            ram_dir = await asyncio.to_thread(defects.repair_stored_image, ram_dir, self._slot / "repaired")
        with self._kernel_memory.transfer():
            await self._container.restore(ram_dir)
        self._saved_bytes = pages_file.written_bytes(ram_dir)

    async def _finish_loading(self, container: CurrentContainer, permit: AsyncExitStack) -> None:
        """Hold the permit until the pages are in or the sandbox ends, as it does if one cannot be read."""
        async with permit:
            try:
                await container.wait_for_pages()
            except SandboxError as error:
                log.info("a sandbox did not load all its pages: %s", error)
            self._loading_bytes = 0

    async def _checkpoint(self, ram_dir: Path) -> None:
        await self._container.pause()
        self._paused = True
        try:
            with self._kernel_memory.transfer():
                await self._container.checkpoint(ram_dir)
        except DeletedFilesError:
            raise self._refusal_over_deleted_files() from None
        self._saved_bytes = pages_file.written_bytes(ram_dir)
        if self.layout.has_filestores:
            filestores.record_memory(ram_dir, self.memory())

    async def proceed(self) -> None:
        if self._paused:
            await self._container.resume()
            self._paused = False

    def freeze(self) -> None:
        self._require_processes()
        self._freezer.freeze()

    def thaw(self) -> None:
        self._require_processes()
        self._freezer.thaw()
        if self._renames:
            self._renames.resume()

    async def quiesce_files(self) -> None:
        if self._renames:
            await self._renames.pause()

    def cpu_seconds(self) -> float:
        return self._tree.cpu_seconds()

    def runnable(self) -> set[int]:
        return self._tree.runnable()

    def has_active_thread(self) -> bool:
        return self._tree.has_active_thread()

    def watch_progress(self) -> Callable[[], bool]:
        has_worked = self._tree.watch_progress()
        return lambda: has_worked() or self._preparing

    def memory(self) -> int:
        with suppress(OSError):
            if pages := self._page_bytes():
                return pages + self._kernel_memory.charge()
        return 0

    def overhead(self) -> int:
        return private_memory(self._tree.root) - self._kernel_memory.charge() + HELPER_BYTES

    def process_count(self) -> int:
        processes = self._processes
        return len(processes.members()) if processes else 0

    def deleted_bytes(self) -> int:
        processes = self._processes
        return deleted_bytes(processes.root, self._filestores) if processes else 0

    def root_bytes(self) -> int:
        return filestores.used_bytes(self._filestores) if self._processes else 0

    def error_output(self) -> str:
        try:
            return os.read(self._errors, 1 << 16).decode(errors="replace").strip()[-600:]
        except BlockingIOError:
            return ""

    def kill(self) -> None:
        self._tree.send_kill()

    async def destroy(self) -> None:
        processes, self._processes = self._processes, None
        if processes:
            self._freezer.forget()
        if processes and self._paused and not self._confined:
            # It can touch no file again, so nobody need wait while the kernel takes back its memory.
            processes.send_kill()
            processes.forget()
        elif processes:
            await processes.kill()
        await self._cleanup.aclose()

    @property
    def _tree(self) -> ProcessTree:
        return self._require_processes()

    def _require_processes(self) -> ProcessTree:
        if not self._processes:
            raise SandboxError("the sandbox has ended")
        return self._processes

    def _page_bytes(self) -> int:
        with suppress(OSError):
            self._memory_file = self._memory_file or find_memory_file(self._tree.root)
            if self._memory_file:
                return max(os.stat(self._memory_file).st_blocks * 512, self._loading_bytes)
        return 0

    def _deleted_files(self, *, only_writable: bool = False) -> list[os.stat_result]:
        return process_tree.deleted_files(self._tree.root, self._filestores, only_writable=only_writable)

    def _refusal_over_deleted_files(self) -> SandboxError:
        rebuilt = self._renames is not None and self._renames.has_rebuilt
        remedy = deleted_files.remedy(
            self._deleted_files(), self.layout.layers, self._started_ns, rebuilt=rebuilt
        )
        return HoldsDeletedFiles(remedy, self._checkpoint)

    async def _watch_renames(self) -> None:
        devices = {self.layout.folder(self._slot, path).stat().st_dev for path in self.layout.layers}
        renames = Renames(self._tree.root, devices, lambda: self.kill() if self._processes else None)
        self._renames = renames
        self._cleanup.push_async_callback(renames.close)
        try:
            await renames.start()
        except OSError as error:
            raise SandboxError(f"cannot watch the sandbox's renames: {error}") from None

    def _lowers(self, path: str, checkout: Checkout) -> list[Path]:
        return [*checkout.layers[path].lowers, *(image_folders(self._image, path) or [self._slot / "empty"])]

    def _attach(self, path: str, checkout: Checkout) -> None:
        layer, lowers = checkout.layers[path], self._lowers(path, checkout)
        folder, inside = self.layout.source(path)
        try:
            with mounts.folder_inside(self._slot / folder, inside) as target:
                mounts.mount_overlay(target, lowers, layer.upper, layer.work)
        except NotADirectoryError:
            raise SandboxError(f"{path} cannot be mounted: a file or a link is in its way") from None
        if not inside.parts:
            self.on_destroy(lambda: mounts.unmount(self._slot / folder))
