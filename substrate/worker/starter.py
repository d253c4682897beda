"""Gives an activation its files and its running sandbox: a spare if one fits, and otherwise new ones.

A spare is a checkout with a sandbox that was started on it ahead of time, and has served nobody. Only what
many actors start from can have spares: empty folders, seeds, or a shared snapshot such as a template's.
"""

from __future__ import annotations

import asyncio
import logging
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from scheduler.fleet import Launch
from snapshot import Checkout, SnapshotError, Snapshots
from substrate.model.specs import layer_paths
from substrate.proto.control_pb2 import ActorSpec
from substrate.system.background import Background
from substrate.worker.compatibility import SnapshotMeta, require_known_guest
from substrate.worker.node_disk import SAVE_HEADROOM, make_room
from substrate.worker.permits import Permits
from substrate.worker.sandbox import Sandbox, SandboxClass, SandboxError
from substrate.worker.sandbox.admission import image_bytes
from substrate.worker.sandbox.gvisor.layout import Layout
from substrate.worker.sandbox.gvisor.pool import GvisorClass, local_addresses
from substrate.worker.sandbox.gvisor.spare import SpareSandbox
from substrate.worker.sandbox.process_tree import machine_is_quiet
from substrate.worker.spare_demand import SpareDemand

log = logging.getLogger(__name__)

SHARE_OF_MEMORY = 0.05
SPARE_BYTES = 32 << 20  # Beside its RAM image.
REVIEW_SECONDS = 2
POLL_SECONDS, QUIET_POLLS = 0.015, 3
# On a machine that has no lull, a spare is made once nothing has started for this long. A kind's first is
# made sooner: the next start would otherwise do the same work.
PATIENCE_SECONDS, PATIENCE_FOR_FIRST = 2, 0.25


class Kind(NamedTuple):
    """All that a spare is made from. Actors of one kind can take each other's."""

    layout: Layout
    ipv6_addresses: frozenset[str]
    snapshot: str | None
    seeds: tuple[tuple[str, str], ...]
    atespace: str  # Empty if it holds nobody's data.

    @classmethod
    def of(cls, spec: ActorSpec, snapshot: str | None, atespace: str) -> Kind:
        layout, seeds = Layout.of(spec, layer_paths(spec)), tuple(sorted(_seeds(spec).items()))
        return cls(layout, local_addresses(spec), snapshot, seeds, atespace if snapshot or seeds else "")

    def sources(self) -> Iterable[str]:
        return filter(None, [self.snapshot, *dict(self.seeds).values()])


@dataclass
class _Spare:
    checkout: Checkout
    sandbox: SpareSandbox

    async def destroy(self) -> None:
        try:
            await self.sandbox.destroy()
        finally:
            await self.checkout.close(keep=False)


class Starter:
    def __init__(
        self,
        snapshots: Snapshots,
        permits: Permits,
        gvisor: GvisorClass,
        usual: ActorSpec,
        memory: Callable[[], int],
        locate: Callable[[str], Awaitable[object]],
    ) -> None:
        """`memory` is what the worker may fill now. `locate` gives None for a snapshot that was deleted."""
        self._snapshots, self._permits, self._gvisor = snapshots, permits, gvisor
        self._memory, self._locate = memory, locate
        self._demand = SpareDemand(Kind.of(usual, None, ""), SPARE_BYTES)
        self._stock: defaultdict[Kind, deque[asyncio.Task[_Spare | None]]] = defaultdict(deque)
        self._starting, self._last_start = 0, 0.0
        self._started = asyncio.Event()
        self._background = Background()

    async def start(
        self, launch: Launch, spec: ActorSpec, sandbox_class: SandboxClass, lap: Callable[[str], None]
    ) -> tuple[Checkout, Sandbox]:
        is_common = launch.snapshot is None or (launch.shared and not launch.boot)
        has_spares = is_common and sandbox_class is self._gvisor
        kind = Kind.of(spec, launch.snapshot, launch.atespace) if has_spares else None
        self._starting += 1
        try:
            await make_room(self._snapshots, SAVE_HEADROOM)
            spare = await self._take(kind, spec, lap) if kind else None
            checkout, sandbox = spare or await self._start_anew(launch, spec, sandbox_class, lap)
        finally:
            self._starting -= 1
            self._last_start = time.monotonic()
        lap("sandbox")
        if kind and checkout.layers.keys() == set(kind.layout.layers):  # A snapshot may have more.
            self._demand.record(kind, SPARE_BYTES + image_bytes(checkout.ram_dir), time.monotonic())
            self._started.set()
        return checkout, sandbox

    async def keep_stocked(self) -> None:
        """Make and end spares, one at a time, until they match the demand."""
        review_at, short_since = 0.0, time.monotonic()
        while True:
            self._started.clear()
            if time.monotonic() >= review_at:
                review_at = time.monotonic() + REVIEW_SECONDS
                await self.drop_deleted()
                await self._drop_dead()
            if short := await self._trim():
                patience = PATIENCE_SECONDS if short in self._stock else PATIENCE_FOR_FIRST
                if not await self._wait_for_lull(short_since, patience):
                    continue
                if kind := await self._trim():
                    self._stock[kind].append(making := self._background.start(self._make(kind)))
                    await asyncio.wait([making])
            else:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._started.wait(), REVIEW_SECONDS)
            short_since = time.monotonic()

    async def drop_deleted(self) -> None:
        """End the spares that hold the data of a deleted snapshot."""
        for kind in list(self._stock):
            with suppress(SnapshotError):
                if None in [await self._locate(source) for source in kind.sources()]:
                    self._demand.forget(kind)
                    await self._shrink(kind, 0)

    async def _drop_dead(self) -> None:
        for stock in list(self._stock.values()):
            for making in list(stock):
                spare = making.result() if making.done() and making in stock else None
                if spare and not spare.sandbox.is_alive():
                    stock.remove(making)
                    await spare.destroy()

    async def _start_anew(
        self, launch: Launch, spec: ActorSpec, sandbox_class: SandboxClass, lap: Callable[[str], None]
    ) -> tuple[Checkout, Sandbox]:
        layers, seeds = layer_paths(spec), _seeds(spec)
        async with self._permits.download(launch.size):
            if launch.snapshot is None:
                checkout = await self._snapshots.fresh(layers, seeds)
            else:
                checkout = await self._snapshots.checkout(
                    launch.snapshot, shared=launch.shared, ram=not launch.boot, layers=layers, seeds=seeds
                )
                if launch.boot and _files_version(checkout) != spec.files_version:
                    checkout = await self._replace_files(checkout, spec)
        lap("checkout")
        try:
            if checkout.ram_dir:
                require_known_guest(checkout.meta)
            return checkout, await sandbox_class.start(spec, checkout)
        except BaseException:
            await checkout.close(keep=False)
            raise

    async def _replace_files(self, old: Checkout, spec: ActorSpec) -> Checkout:
        """Close a checkout, and return one with its log and a new actor's files."""
        try:
            async with AsyncExitStack() as undo:
                new = await self._snapshots.fresh(layer_paths(spec), _seeds(spec))
                undo.push_async_callback(new.close, keep=False)
                await asyncio.to_thread(shutil.copytree, old.logs_dir, new.logs_dir, dirs_exist_ok=True)
                undo.pop_all()
                return new
        finally:
            await old.close(keep=False)

    async def _take(
        self, kind: Kind, spec: ActorSpec, lap: Callable[[str], None]
    ) -> tuple[Checkout, Sandbox] | None:
        """The oldest spare of a kind, running. One that is still being made is nearer done than a new one."""
        if not self._stock.get(kind) or not (spare := await self._stock[kind].popleft()):
            return None
        lap("checkout")
        async with AsyncExitStack() as undo:
            undo.push_async_callback(spare.destroy)
            with suppress(SandboxError, OSError):  # A new sandbox may do better, or else gives the cause.
                sandbox = await self._gvisor.claim(spare.sandbox, spec)
                undo.pop_all()
                return spare.checkout, sandbox
        return None

    async def _make(self, kind: Kind) -> _Spare | None:
        layers, seeds = kind.layout.layers, dict(kind.seeds)
        try:
            async with AsyncExitStack() as undo:
                if kind.snapshot is None:
                    checkout = await self._snapshots.fresh(layers, seeds)
                else:
                    checkout = await self._snapshots.checkout(
                        kind.snapshot, shared=True, layers=layers, seeds=seeds
                    )
                undo.push_async_callback(checkout.close, keep=False)
                sandbox = await self._gvisor.make_spare(kind.layout, checkout, kind.ipv6_addresses)
                undo.pop_all()
                return _Spare(checkout, sandbox)
        except Exception as error:  # Whoever waits for it starts a new one, and meets the cause there.
            log.warning("cannot make a spare sandbox: %r", error)
            self._demand.forget(kind)
            return None

    async def _trim(self) -> Kind | None:
        """End the spares that are not wanted. Returns the kind to make next, if any is short."""
        plan = self._demand.plan(int(self._memory() * SHARE_OF_MEMORY), time.monotonic())
        for kind in list(self._stock):
            await self._shrink(kind, plan[kind])
        counts = {kind: len(self._stock.get(kind, ())) for kind in plan}
        return min((kind for kind in plan if counts[kind] < plan[kind]), key=counts.__getitem__, default=None)

    async def _shrink(self, kind: Kind, count: int) -> None:
        while len(self._stock[kind]) > count:
            if spare := await self._stock[kind].popleft():
                await spare.destroy()
        if not self._stock[kind]:
            del self._stock[kind]

    async def _wait_for_lull(self, began: float, patience: float) -> bool:
        """False if none comes before the stock is due for another review."""
        give_up_at, quiet_polls = time.monotonic() + REVIEW_SECONDS, 0
        while quiet_polls < QUIET_POLLS and (quiet_polls or time.monotonic() < give_up_at):
            await asyncio.sleep(POLL_SECONDS)
            is_overdue = time.monotonic() > max(began, self._last_start) + patience
            may_go = not self._starting and (is_overdue or machine_is_quiet())
            quiet_polls = quiet_polls + 1 if may_go else 0
        return bool(quiet_polls)


def _files_version(checkout: Checkout) -> int:
    return msgspec.json.decode(checkout.meta, type=SnapshotMeta).files_version


def _seeds(spec: ActorSpec) -> dict[str, str]:
    return {path: seed.id for path, seed in spec.seeds.items()}
