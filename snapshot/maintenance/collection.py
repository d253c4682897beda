"""Garbage collection: deletes and shrinks packs while saves and checkouts go on.

A pack is condemned in the catalog when its last user is forgotten, and no snapshot can be published with it
after that. A new snapshot reuses only frames of a published one, so the frames that a pack's users need at
one moment include all that will ever be needed, and the pack can be replaced by an object with only those.
"""

import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from snapshot.errors import Corrupt, NewerFormat
from snapshot.format import packs
from snapshot.format.packs import WholePack, pack_key
from snapshot.repository import Repository
from snapshot.stores import StoredObject
from snapshot.threads import TRANSFER, in_thread
from snapshot.transfer.reader import Reader

Referenced = Callable[[Sequence[str]], Awaitable[set[str]]]

_BATCH = 1000
_WORTH_A_QUICK_REPACK = 256 << 10
_WORTH_A_THOROUGH_REPACK = 4 << 10


@dataclass
class CollectReport:
    forgotten_snapshots: int = 0
    deleted_packs: int = 0
    repacked_packs: int = 0
    refused: str | None = None  # why nothing was touched


class Collector:
    def __init__(self, repository: Repository) -> None:
        self._repository, self._store, self._catalog = repository, repository.store, repository.catalog
        self._registrations: int | None = None

    async def collect(self, referenced: Referenced, *, thorough: bool, grace: float = 0) -> CollectReport:
        """Delete unused packs and shrink half-dead ones, once they have been so for `grace` seconds.

        `thorough` also forgets the snapshots that `referenced` leaves out, and sweeps abandoned uploads.
        """
        report = CollectReport(refused=await self._reason_to_refuse(thorough))
        if report.refused:
            return report
        if thorough:
            async for snapshots in self._catalog.snapshots():
                unwanted = list(set(snapshots) - await referenced(snapshots))
                await self._catalog.forget(unwanted)
                report.forgotten_snapshots += len(unwanted)
            await self._sweep(grace, report)
            await self._catalog.queue_sparse()
        while condemned := await self._catalog.condemned(grace, _BATCH):
            await self._delete(condemned, report)
            await self._catalog.deleted(condemned)
            if len(condemned) < _BATCH:
                break
        dead_bytes = _WORTH_A_THOROUGH_REPACK if thorough else _WORTH_A_QUICK_REPACK
        await self._repack_sparse(grace, dead_bytes, report)
        return report

    async def adopt(self) -> None:
        """Accept outdated records as the truth. Collection then deletes what only newer records knew."""
        await self._catalog.adopt([])
        async for batch in self._stored_packs():
            await self._catalog.adopt(list(batch))

    async def is_newer_than_records(self) -> bool:
        """Whether the store has a pack that was never registered, as after the catalog lost writes."""
        async for batch in self._stored_packs():
            if await self._catalog.unheard_of(list(batch)):
                return True
        return False

    async def _reason_to_refuse(self, thorough: bool) -> str | None:
        state = await self._catalog.state()
        if state.binding != self._repository.binding:
            return f"the records are empty or belong to another store than {self._store.url}"
        outdated = state.outdated
        in_doubt = thorough or self._registrations is None or state.registrations < self._registrations
        if not outdated and in_doubt and await self.is_newer_than_records():
            await self._catalog.mark_outdated()
            outdated = True
        if outdated:
            return (
                f"the store {self._store.url} holds newer snapshots than the records know of; "
                "nothing is deleted until the newer records are back, or these are accepted as the truth"
            )
        self._registrations = state.registrations
        return None

    async def _stored_packs(self) -> AsyncIterator[dict[bytes, StoredObject]]:
        listing = self._store.list(packs.FOLDER)
        while batch := await in_thread(TRANSFER, lambda: list(itertools.islice(listing, _BATCH))):
            yield {pack: found for found in batch if (pack := packs.pack_named(found.key))}

    async def _sweep(self, grace: float, report: CollectReport) -> None:
        """Delete uploads that landed after their snapshot was given up."""
        await in_thread(TRANSFER, self._store.sweep)
        async for batch in self._stored_packs():
            old = [pack for pack, found in batch.items() if not grace or found.modified < time.time() - grace]
            unrecorded = await self._catalog.unrecorded(old)
            unheard_of = await self._catalog.unheard_of(unrecorded)
            await self._delete(list(set(unrecorded) - set(unheard_of)), report)

    async def _delete(self, unused: list[bytes], report: CollectReport) -> None:
        await in_thread(TRANSFER, self._store.delete, [pack_key(pack) for pack in unused])
        report.deleted_packs += len(unused)

    async def _repack_sparse(self, grace: float, dead_bytes: int, report: CollectReport) -> None:
        # A pack that cannot be repacked now is queued again by the next thorough pass.
        while sparse := await self._catalog.take_sparse(grace, dead_bytes):
            pack, users = sparse
            needed = await self._needed_frames(pack, users)
            data = await in_thread(TRANSFER, self._store.get, pack_key(pack)) if needed else None
            if not needed or data is None:
                continue
            smaller = WholePack(data).keeping(needed)
            if len(smaller) >= len(data) or not await in_thread(
                TRANSFER, self._is_whole, pack, smaller, needed
            ):
                continue
            await in_thread(TRANSFER, self._store.put, pack_key(pack), smaller)
            report.repacked_packs += 1
            if not await self._catalog.resize(pack, len(smaller)):
                await self._delete([pack], report)

    def _is_whole(self, pack: bytes, data: bytes, needed: dict[int, int]) -> bool:
        """Whether every needed frame decrypts, so that a bad read cannot replace a good object."""
        cipher, whole = self._repository.keys.pack_cipher(pack), WholePack(data)
        return all(packs.unseal(cipher, at, whole.sealed(at, length)) for at, length in needed.items())

    async def _needed_frames(self, pack: bytes, users: list[str]) -> dict[int, int] | None:
        """Lengths by offset. None if a user cannot be read: it may have passed frames on to a child."""
        needed: dict[int, int] = {}
        for user in users:
            location = await self._catalog.locate(user)
            if location is None:
                return None
            try:
                manifest = await Reader(self._repository).manifest(user, location, read_ahead=False)
            except (Corrupt, NewerFormat):
                return None
            needed |= {frame.offset: frame.length for frame in manifest.frames() if frame.pack == pack}
            if location.pack == pack:
                needed[location.offset] = location.length
        return needed
