"""`Repository`: an opened store with its catalog and key. It reads, checks and collects snapshots."""

import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from snapshot.catalog import Catalog, Location
from snapshot.errors import Corrupt
from snapshot.format import header
from snapshot.format.keys import Keys
from snapshot.format.records import decode_listing
from snapshot.maintenance.checking import Check, Damage
from snapshot.maintenance.collection import Collector, CollectReport, Referenced
from snapshot.stores import ObjectStore
from snapshot.transfer.images import StoredImage
from snapshot.transfer.publisher import Publisher
from snapshot.transfer.reader import Reader

_LOG_BATCH = 1 << 20


@dataclass(frozen=True)
class SnapshotInfo:
    meta: bytes
    has_ram: bool
    layers: list[str]
    logs: dict[str, int]


class Repository:
    """An opened store with its catalog and key. Workers and servers each open their own."""

    def __init__(self, store: ObjectStore, catalog: Catalog, keys: Keys, binding: str) -> None:
        self.store = store
        self.catalog = catalog
        self.publisher = Publisher(store, catalog, keys, binding)
        self.keys = keys
        self._collector = Collector(store, catalog, keys, binding)

    @classmethod
    async def open(cls, store: ObjectStore, catalog: Catalog, key: bytes) -> "Repository":
        """Create or check the store's header. Raises WrongKey, NewerFormat or WrongCatalog."""
        keys = Keys(key)
        return cls(store, catalog, keys, await header.bind(store, catalog, keys))

    @staticmethod
    async def binding_of(store: ObjectStore) -> str | None:
        """The id that ties the store to its catalog, wherever either is moved. None if it has no header."""
        return await header.binding_of(store)

    def reader(self) -> Reader:
        return Reader(self.store, self.keys)

    async def locate(self, snapshot_id: str) -> Location:
        location = await self.catalog.locate(snapshot_id)
        if location is None:
            raise Corrupt(f"the records have no snapshot {snapshot_id}")
        return location

    async def describe(self, snapshot_id: str) -> SnapshotInfo:
        manifest = await self.reader().manifest(snapshot_id, await self.locate(snapshot_id))
        logs = {os.fsdecode(name): size for name, size in manifest.log_sizes.items()}
        return SnapshotInfo(manifest.meta, manifest.ram is not None, list(manifest.layers), logs)

    async def read_log(self, snapshot_id: str, name: str, offset: int = 0) -> AsyncIterator[bytes]:
        """A log's bytes from `offset`. A log that the snapshot lacks is empty."""
        reader = self.reader()
        logs = (await reader.manifest(snapshot_id, await self.locate(snapshot_id), read_ahead=True)).logs
        nodes = decode_listing(await reader.chunks(logs.space, logs.own))
        chunks = {node.name: node.chunks for node in nodes if node.depth == 0}.get(os.fsencode(name), ())
        async for batch in reader.stream(logs.space, chunks, _LOG_BATCH, max(offset, 0)):
            yield b"".join(batch)

    def image(self, digest: str) -> StoredImage:
        return StoredImage(self.store, self.keys, digest)

    async def check_image(self, digest: str, *, read_data: bool) -> None:
        """Raises Corrupt for the first object that is missing or cut off, or with `read_data` altered."""
        await self.image(digest).check(read_data=read_data)

    async def forget(self, snapshot_ids: Sequence[str]) -> None:
        """Drop snapshots that nothing refers to any more, published or not."""
        await self.catalog.forget(snapshot_ids)

    async def collect(self, referenced: Referenced, *, thorough: bool, grace: float = 0) -> CollectReport:
        """Delete unused packs and shrink half-dead ones, once they have been so for `grace` seconds.

        `thorough` also forgets the snapshots that `referenced` leaves out, and sweeps abandoned uploads.
        """
        return await self._collector.collect(referenced, thorough, grace)

    async def is_newer_than_records(self) -> bool:
        """Whether the store holds a pack that the catalog never heard of. Changes nothing."""
        return await self._collector.is_newer_than_records()

    async def adopt(self) -> None:
        """Accept outdated records as the truth. Collection then deletes what only newer records knew."""
        await self._collector.adopt()

    async def check(self, snapshot_ids: Sequence[str], *, read_data: bool) -> list[Damage]:
        """Read each manifest and the end of each pack, or with `read_data` everything that they need."""
        return await Check(self.store, self.catalog, self.keys, read_data).run(snapshot_ids)
