"""The blocking part of a save: reads a checkout's directories, and writes their frames and manifest."""

from collections.abc import Iterator, Set
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from snapshot.content.changes import Changes, TreeState
from snapshot.content.compaction import packs_to_retire
from snapshot.content.flatten import flatten
from snapshot.content.pages import Indexes
from snapshot.content.ram import RamDelta, read_ram
from snapshot.content.scan import Scan, encode_listing
from snapshot.format.records import Manifest, Node, Ram, StoredLayer, Tree, chunks_of, decode_listing
from snapshot.local.captured_files import CapturedFiles
from snapshot.local.state import LOGS, CheckoutFiles, NodeResources, State
from snapshot.transfer.writer import FrameSink, SpaceWriter, chunk_ranges

DEEPEST_STACK = 8


class _Changed(Exception):
    pass


def _refuse_writes(*_: object) -> None:
    raise _Changed


@dataclass
class Save:
    node: NodeResources
    files: CheckoutFiles
    captured: CapturedFiles | None
    parent_is_stored: bool  # if not, the lower directories are saved again too
    held_bytes: int = 0
    equal_pages: dict[bytes, Indexes] = field(default_factory=dict)  # for `ParentImage`

    def run(
        self, sink: FrameSink, snapshot: str, ram_dir: Path | None, meta: bytes, skip_unchanged: bool
    ) -> State | None:
        old = self.files.parent.manifest
        with ExitStack() as opened:
            delta = None
            if ram_dir:
                known = self.files.parent.ram if self.parent_is_stored else None
                previous = (self.files.ram_dir, known) if self.files.ram_dir and known else None
                delta = read_ram(opened, ram_dir, old.ram or Ram(), previous)
            ram_bytes = sum(delta.sizes.values()) if delta else 0
            may_skip = skip_unchanged and meta == old.meta and (delta is None) == (old.ram is None)
            if may_skip and (delta is None or delta.is_unchanged()) and self._files_are_unchanged():
                self.held_bytes += ram_bytes
                return None

            self.held_bytes = ram_bytes
            retired = None
            if self.parent_is_stored:
                spaces = [layer.space for layer in (*old.layers.values(), old.logs)]
                retired = packs_to_retire([*spaces, delta.reused()] if delta else spaces, old.written)
            state = self._save_files(sink, retired, reshape=True)
            if delta and ram_dir:
                writer = SpaceWriter(sink, self.node.repository.keys, (old.ram or Ram()).space, retired)
                state.manifest.ram, state.ram = delta.write(writer)
                state.ram_folder = ram_dir.name
            if self.captured and isinstance(delta, RamDelta):
                self.equal_pages = delta.equal_pages()
        state.manifest.snapshot, state.manifest.meta, state.manifest.written = snapshot, meta, old.written
        return state

    def _files_are_unchanged(self) -> bool:
        old = self.files.parent.manifest
        try:
            new = self._save_files(_refuse_writes, set(), reshape=False).manifest
        except _Changed:
            return False
        return new.logs.own == old.logs.own and all(
            (layer.own, layer.root) == (old.layers[mount].own, old.layers[mount].root)
            for mount, layer in new.layers.items()
        )

    def _save_files(self, sink: FrameSink, retired: Set[bytes] | None, *, reshape: bool) -> State:
        old, keys = self.files.parent.manifest, self.node.repository.keys
        state = State(Manifest())
        for mount, layer in old.layers.items():
            writer = SpaceWriter(sink, keys, layer.space, retired)
            state.manifest.layers[mount], state.uppers[mount] = self._save_layer(writer, mount, reshape)

        writer = SpaceWriter(sink, keys, old.logs.space, retired)
        writer.offer(old.logs.own)
        scan = Scan(writer, "the log folder", self.node.limits, self.files.parent.logs)
        own, state.logs = scan.run(self._changes(LOGS))
        space = writer.finish(*chunk_ranges([*own, *chunks_of(scan.nodes)]))
        state.manifest.logs = StoredLayer(space, [], own)
        state.manifest.log_sizes = {node.name: node.size for node in scan.nodes if node.depth == 0}
        self.held_bytes += scan.data_bytes
        return state

    def _save_layer(self, writer: SpaceWriter, mount: str, reshape: bool) -> tuple[StoredLayer, TreeState]:
        old = self.files.parent.manifest.layers[mount]
        sealed = old.sealed
        if reshape and not self.parent_is_stored:
            scans = [Scan(writer, mount, self.node.limits) for _ in self.files.lowers[mount]]
            for scan, lower in zip(scans, self.files.lowers[mount], strict=True):
                scan.run(Changes(lower.path, None))
            sealed = _seal_as_one(writer, [scan.nodes for scan in scans])
        elif reshape and len(sealed) >= DEEPEST_STACK:
            sealed = _seal_as_one(writer, list(self._lower_listings(mount)))

        upper, previous = self._changes(mount), self.files.parent.uppers.get(mount)
        lower_chunks = (chunk for listing in self._lower_listings(mount) for chunk in chunks_of(listing))
        writer.offer(old.own)
        scan = Scan(writer, mount, self.node.limits, previous, lower_chunks)
        own, state = scan.run(upper)
        self.held_bytes += scan.data_bytes
        space = writer.finish(*chunk_ranges([*own, *chunks_of(scan.nodes)]))
        return StoredLayer(space, sealed, own, upper.root, any(node.link for node in scan.nodes)), state

    def _changes(self, mount: str) -> Changes:
        if self.captured:
            return self.captured.trees[mount]
        return self.files.changes(mount, self.node.trust_stamps and self.parent_is_stored)

    def _lower_listings(self, mount: str) -> Iterator[list[Node]]:
        for lower in self.files.lowers[mount]:
            yield decode_listing(msgspec.msgpack.decode(lower.detail, type=list[bytes]))


def _seal_as_one(writer: SpaceWriter, stack: list[list[Node]]) -> list[Tree]:
    nodes = flatten(stack)
    tree = [writer.store(piece) for piece in encode_listing(nodes)]
    writer.seal([*tree, *chunks_of(nodes)])
    return [tree] if tree else []
