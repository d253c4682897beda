"""The `gvisor` sandbox class: starts each actor in a pre-created sandbox if there is one."""

from __future__ import annotations

import asyncio
import itertools
import os
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from snapshot import Checkout, SnapshotError
from substrate.errors import Error
from substrate.images import Image, eviction
from substrate.model.access import ipv6_literals
from substrate.proto.control_pb2 import ActorSpec
from substrate.provision.programs import Runsc
from substrate.system.tally import Tally
from substrate.worker.sandbox import Sandbox, SandboxError, mounts
from substrate.worker.sandbox.admission import Admission
from substrate.worker.sandbox.cgroups import CpuLimits
from substrate.worker.sandbox.gvisor import filestores
from substrate.worker.sandbox.gvisor.control_socket import container_for
from substrate.worker.sandbox.gvisor.layout import Layout
from substrate.worker.sandbox.gvisor.precreated import Precreated
from substrate.worker.sandbox.gvisor.runsc import Container, honours_setuid
from substrate.worker.sandbox.gvisor.sandbox import OWN_COST, GvisorSandbox
from substrate.worker.sandbox.gvisor.spare import SpareSandbox
from substrate.worker.sandbox.gvisor.tools import assemble_tools
from substrate.worker.sandbox.process_tree import machine_is_quiet


def local_addresses(spec: ActorSpec) -> frozenset[str]:
    """The IPv6 addresses that an actor's egress rules name, on which its guest must be able to listen."""
    return frozenset(address for address, _ in ipv6_literals(spec))


def _fitted(layout: Layout, checkout: Checkout) -> Layout:
    return layout if filestores.are_needed_by(checkout.ram_dir) else replace(layout, has_filestores=False)


class GvisorClass:
    """The `SandboxClass` for one build of runsc."""

    own_cost = OWN_COST

    def __init__(
        self,
        build: Runsc,
        folder: Path,
        find_image: Callable[[str], Awaitable[Image]],
        needs: frozenset[str],
        cpu_limits: CpuLimits | None,
        admission: Admission,
    ) -> None:
        self.needs = needs
        self._build, self._find_image, self._cpu_limits = build, find_image, cpu_limits
        self._disk_folder = folder.with_name(f"{folder.name}-filestores")
        shutil.rmtree(self._disk_folder, ignore_errors=True)
        for each in (folder, self._disk_folder):
            each.mkdir(0o700, parents=True, exist_ok=True)
        mounts.mount_shared_tmpfs(folder)
        self._folder = folder
        # runsc keeps a socket in each slot, and such a path must be short. One in a flag can have no comma.
        self._short_folder, self._short_disk_folder = (
            Path(f"/proc/{os.getpid()}/fd/{os.open(each, os.O_PATH)}") for each in (folder, self._disk_folder)
        )
        self._admission = admission
        self._numbers = itertools.count()
        self._precreated = Precreated(self._precreate, GvisorSandbox.destroy, machine_is_quiet)
        self._tools: dict[str, Path] = {}
        self._tools_lock = asyncio.Lock()
        self._roots: dict[Layout, Path] = {}
        self._root_users: Tally[Layout] = Tally()

    async def start(self, spec: ActorSpec, checkout: Checkout) -> Sandbox:
        layout = _fitted(Layout.of(spec, checkout.layers), checkout)
        sandbox = await self._take_precreated(layout) or await self._create(
            layout, self._new_container(), self._admission
        )
        try:
            self._limit_cpu(sandbox, spec)
            await sandbox.run(checkout, set(local_addresses(spec)))
        except BaseException:
            await sandbox.destroy()
            raise
        self._precreated.restock(layout)
        return sandbox

    async def make_spare(
        self, layout: Layout, checkout: Checkout, ipv6_addresses: frozenset[str]
    ) -> SpareSandbox:
        container, layout = self._new_container(), _fitted(layout, checkout)
        # With permits of its own, since no start or save may have to wait for it.
        spare = SpareSandbox(await self._create(layout, container, Admission(1)), container)
        try:
            await spare.prepare(checkout, set(ipv6_addresses))
        except BaseException:
            await spare.destroy()
            raise
        return spare

    async def claim(self, spare: SpareSandbox, spec: ActorSpec) -> Sandbox:
        """Let a spare run, as the sandbox of an actor. After an error, the caller destroys it."""
        if not spare.is_alive():
            raise SandboxError("the spare sandbox has ended")
        self._limit_cpu(spare.sandbox, spec)
        await spare.release()
        return spare.sandbox

    async def warm_up(self, layout: Layout) -> None:
        """Pre-create a first sandbox. Raises if this machine cannot create sandboxes."""
        await self._precreated.add(layout)

    def _limit_cpu(self, sandbox: GvisorSandbox, spec: ActorSpec) -> None:
        if spec.cpu and self._cpu_limits:
            sandbox.limit_cpu(self._cpu_limits, spec.cpu)

    async def _take_precreated(self, layout: Layout) -> GvisorSandbox | None:
        if (creating := self._precreated.take(layout)) is None:
            return None
        try:
            sandbox = await creating
        except (Error, SandboxError, SnapshotError, OSError):
            return None  # Whatever stood in its way may have passed.
        if sandbox.is_alive():
            sandbox.thaw()
            return sandbox
        await sandbox.destroy()
        return None

    async def _precreate(self, layout: Layout) -> GvisorSandbox:
        sandbox = await self._create(layout, self._new_container(), self._admission)
        sandbox.freeze()  # Even before it starts, a sandbox burns 3% of a core.
        return sandbox

    def _new_container(self) -> Container:
        name = f"slot-{next(self._numbers)}"
        return container_for(self._build, self._folder / name, self._short_folder / name)

    async def _create(self, layout: Layout, container: Container, admission: Admission) -> GvisorSandbox:
        image, tools = await self._find_image(layout.image), await self._tools_for(layout.runtime)
        container.filestore_folder = self._short_disk_folder if layout.has_filestores else None
        sandbox = GvisorSandbox(container, container.folder, layout, image, admission)
        root = self._use_root(layout, image)
        sandbox.on_destroy(eviction.keep(image.folder))
        sandbox.on_destroy(lambda: self._leave_root(layout))
        try:
            await sandbox.create(root, tools, self._disk_folder / container.folder.name, self._cpu_limits)
        except BaseException:
            await sandbox.destroy()
            raise
        return sandbox

    async def _tools_for(self, runtime: str) -> Path:
        async with self._tools_lock:
            if runtime not in self._tools:
                folder = self._folder / f"tools-{next(self._numbers)}"
                image, emulates = await self._find_image(runtime), not honours_setuid(self._build.version)
                eviction.keep(image.folder)  # While this worker lives.
                await asyncio.to_thread(assemble_tools, folder, image, emulates_setuid=emulates)
                self._tools[runtime] = folder
            return self._tools[runtime]

    def _use_root(self, layout: Layout, image: Image) -> Path:
        """An overlay on the image, in which runsc can make its mount points and leave the image as it is."""
        if layout not in self._roots:
            folder = self._folder / f"root-{next(self._numbers)}"
            for name in ("merged", "upper", "work"):
                (folder / name).mkdir(0o755, parents=True)
            mounts.mount_overlay(folder / "merged", image.lowers, folder / "upper", folder / "work")
            self._roots[layout] = folder
        self._root_users.add(layout)
        return self._roots[layout] / "merged"

    def _leave_root(self, layout: Layout) -> None:
        self._root_users.remove(layout)
        if layout not in self._root_users:
            folder = self._roots.pop(layout)
            mounts.unmount(folder / "merged")
            shutil.rmtree(folder)
