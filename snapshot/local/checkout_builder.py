"""Restores a snapshot as a checkout, from the node's cache where it can and otherwise from the store."""

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from snapshot.content.changes import TreeState, attributes_of
from snapshot.content.ram import RamState, restore_ram
from snapshot.content.restore import apply_attributes, observe, restore_tree
from snapshot.content.walk import TreeSummary
from snapshot.format.records import Manifest, Ram, Space, StoredLayer, Tree
from snapshot.local.checkout import Checkout
from snapshot.local.shared_items import Build, Built, SharedItem, SharedItems
from snapshot.local.state import (
    LOGS,
    CheckoutFiles,
    NodeResources,
    State,
    item_name,
    tree_item_name,
    upper_folder,
)
from snapshot.threads import DISK, in_thread
from snapshot.transfer.reader import Reader

_SMALL_RECORD = 4 << 10  # It lists few files, so checking them is not worth a thread.


class _Description(msgspec.Struct, array_like=True):
    """A snapshot's manifest and list of logs, as stored in the shared cache item for its logs."""

    manifest: Manifest
    log_listing: list[bytes]


class CheckoutBuilder:
    def __init__(self, resources: NodeResources, items: SharedItems) -> None:
        self._resources = resources
        self._cache = resources.cache
        self._items = items
        self._reader = Reader(resources.repository)
        self._directories: list[Path] = []
        self._pinned: list[SharedItem] = []

    def abandon(self) -> None:
        for directory in self._directories:
            self._cache.discard(directory)
        for item in self._pinned:
            item.pin.release()

    def empty(self) -> CheckoutFiles:
        directory = self._new_directory()
        (directory / LOGS).mkdir()
        return self._files(directory, State(Manifest()), None, None)

    async def private(self, snapshot: str, with_ram: bool) -> CheckoutFiles:
        taken = await self._take(snapshot)
        if taken is None and (described := await self._items.find(item_name("logs", snapshot))):
            self._pinned.append(described)
            return await self.shared(snapshot, with_ram)
        directory, state = taken or await self._download(snapshot)
        if with_ram and state.manifest.ram and not state.ram:
            state.ram_folder = "ram"
            state.ram = await restore_ram(self._reader, state.manifest.ram, directory / state.ram_folder)
        state.trust_all_stamps()
        if state.ram and not with_ram:
            self._cache.discard(directory / state.ram_folder)
            state.ram = None
        return self._files(directory, state, state, directory / state.ram_folder if state.ram else None)

    async def shared(self, snapshot: str, with_ram: bool) -> CheckoutFiles:
        logs, description = await self._describe(snapshot)
        manifest = description.manifest
        layers = {mount: _inherited(layer) for mount, layer in manifest.layers.items()}
        state = State(replace(manifest, layers=layers))
        ram_dir = None
        if with_ram and manifest.ram:
            item = await self._obtain(item_name("ram", snapshot), partial(self._fetch_ram, manifest.ram))
            ram_dir, state.ram = item.path, msgspec.msgpack.decode(item.detail, type=RamState)
        directory = self._new_directory()

        def copy_logs() -> TreeState:
            shutil.copytree(logs.path, directory / LOGS, symlinks=True)
            for mount, layer in state.manifest.layers.items():
                if not layer.own:
                    _make_upper(directory, mount, layer)
            return observe(directory / LOGS, description.log_listing)

        state.logs = await in_thread(DISK, copy_logs)
        for mount, layer in state.manifest.layers.items():
            if layer.own:
                state.uppers[mount] = await self._fetch_upper(directory, mount, layer)
        return self._files(directory, state, None, ram_dir)

    async def finish(self, files: CheckoutFiles, layers: Sequence[str], seeds: Mapping[str, str]) -> Checkout:
        manifest = files.parent.manifest
        is_new = not manifest.snapshot
        missing = [mount for mount in dict.fromkeys([*layers, *seeds]) if mount not in manifest.layers]
        written = dict(manifest.written) if missing else {}
        added = {mount: await self._seed(files, mount, seeds.get(mount), written) for mount in missing}
        if added:
            # Without an id, the parent no longer passes for unchanged.
            manifest = replace(manifest, snapshot="", layers={**manifest.layers, **added}, written=written)
            files.parent = replace(files.parent, manifest=manifest)
        for mount, layer in manifest.layers.items():
            files.lowers[mount] = [
                await self._obtain(tree_item_name(tree), partial(self._fetch_tree, layer.space, tree))
                for tree in layer.sealed
            ]
        tier = "new" if is_new else "stored" if self._reader.has_fetched else "cached"
        return Checkout(self._resources, files, tier)

    async def _seed(
        self, files: CheckoutFiles, mount: str, seed: str | None, written: dict[bytes, int]
    ) -> StoredLayer:
        """`written` gains the seed's packs. A tree with hard links is not sealed, so a save weighs them."""
        layer = StoredLayer()
        if seed is not None:
            _, description = await self._describe(seed)
            layer = _inherited(description.manifest.layers.get(mount, layer))
            files.sources.append(seed)
            written |= description.manifest.written
        if layer.own:
            files.parent.uppers[mount] = await self._fetch_upper(files.directory, mount, layer)
            return layer
        upper = _make_upper(files.directory, mount, layer)
        return replace(layer, root=attributes_of(bytes(upper), upper.lstat()))

    def _files(self, directory: Path, parent: State, entry: State | None, ram: Path | None) -> CheckoutFiles:
        sources = [parent.manifest.snapshot] if parent.manifest.snapshot else []
        return CheckoutFiles(directory, parent, sources, entry, ram, {}, self._pinned)

    def _new_directory(self) -> Path:
        self._directories.append(self._cache.new_directory())
        return self._directories[-1]

    async def _take(self, snapshot: str) -> tuple[Path, State] | None:
        taken = self._cache.take(item_name("own", snapshot))
        if taken is None:
            return None
        directory, record = taken
        self._directories.append(directory)

        def check() -> State | None:
            state = msgspec.msgpack.decode(record, type=State)
            return state if state.describes(directory) else None

        if state := check() if len(record) <= _SMALL_RECORD else await in_thread(DISK, check):
            return directory, state
        self._cache.discard(directory)
        return None

    async def _download(self, snapshot: str) -> tuple[Path, State]:
        manifest = await self._reader.manifest(snapshot)
        directory = self._new_directory()
        logs = await restore_tree(self._reader, manifest.logs.space, manifest.logs.own, directory / LOGS)
        state = State(manifest, logs)
        for mount, layer in manifest.layers.items():
            state.uppers[mount] = await self._fetch_upper(directory, mount, layer)
        return directory, state

    async def _fetch_upper(self, directory: Path, mount: str, layer: StoredLayer) -> TreeState:
        upper = directory / upper_folder(mount)
        state = await restore_tree(self._reader, layer.space, layer.own, upper)
        if layer.root:
            apply_attributes(bytes(upper), layer.root)
        return state

    async def _describe(self, snapshot: str) -> tuple[SharedItem, _Description]:
        async def build(path: Path) -> Built:
            if taken := await self._take(snapshot):
                manifest, logs = taken[1].manifest, await self._make_shared(*taken, path)
            else:
                manifest = await self._reader.manifest(snapshot)
                logs = await restore_tree(self._reader, manifest.logs.space, manifest.logs.own, path)
            return logs.summary, _Description(manifest, logs.listing)

        item = await self._obtain(item_name("logs", snapshot), build)
        return item, msgspec.msgpack.decode(item.detail, type=_Description)

    async def _make_shared(self, directory: Path, state: State, logs_path: Path) -> TreeState:
        """Turn a snapshot's private cache item into shared ones, by renaming."""

        async def move(folder: str, summary: TreeSummary, detail: object, path: Path) -> Built:
            (directory / folder).rename(path)
            return summary, detail

        if state.ram:
            name = item_name("ram", state.manifest.snapshot)
            await self._obtain(name, partial(move, state.ram_folder, state.ram.summary, state.ram))
        for mount, upper in state.uppers.items():
            if tree := state.manifest.layers[mount].own:
                build = partial(move, upper_folder(mount), upper.summary, upper.listing)
                await self._obtain(tree_item_name(tree), build)
        (directory / LOGS).rename(logs_path)
        self._cache.discard(directory)
        assert state.logs is not None
        return state.logs

    async def _obtain(self, name: str, build: Build) -> SharedItem:
        self._pinned.append(await self._items.obtain(name, build))
        return self._pinned[-1]

    async def _fetch_ram(self, ram: Ram, path: Path) -> Built:
        state = await restore_ram(self._reader, ram, path)
        return state.summary, state

    async def _fetch_tree(self, space: Space, tree: Tree, path: Path) -> Built:
        state = await restore_tree(self._reader, space, tree, path)
        return state.summary, state.listing


def _inherited(layer: StoredLayer) -> StoredLayer:
    """Seal a shared snapshot's layer, unless it has hard links, which a write would then split."""
    return layer if layer.linked else layer.seal()


def _make_upper(directory: Path, mount: str, layer: StoredLayer) -> Path:
    """Make an empty upper directory with the layer's root attributes, which the overlay will show."""
    upper = directory / upper_folder(mount)
    upper.mkdir()
    if layer.root:
        apply_attributes(bytes(upper), layer.root)
    else:
        os.chmod(upper, 0o755)
    return upper
