"""Stores a directory's entries as a layer's own tree."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from snapshot.content import chunking
from snapshot.content.changes import Changes, Entry, TreeState
from snapshot.content.walk import stamp
from snapshot.errors import TooLarge
from snapshot.format.records import HOLE, Chunk, Node, Tree, chunks_of, decode_listing
from snapshot.transfer.writer import SpaceWriter

_NODES_PER_PIECE = 64
_WORTH_SEARCHING_LOWERS = 256 << 10
_METADATA_BYTES = 128  # of link targets, attributes and chunk lists, for each file that the limit allows


@dataclass(frozen=True)
class Limits:
    """Bounds on an actor's own changes to one layer. Holes do not count."""

    layer_bytes: int = 32 << 30
    layer_files: int = 500_000


@dataclass
class Scan:
    _writer: SpaceWriter
    _label: str
    _limits: Limits
    _previous: TreeState | None = None
    _lower_chunks: Iterable[Chunk] = ()  # an iterator, which only a large file makes it read
    nodes: list[Node] = field(default_factory=list)
    data_bytes: int = 0
    _links: dict[int, Node] = field(default_factory=dict)
    _metadata_bytes: int = 0
    _stamps: dict[bytes, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._old_nodes = decode_listing(self._previous.listing) if self._previous else []
        self._old_chunks = chunks_of(self._old_nodes)

    def run(self, changes: Changes) -> tuple[Tree, TreeState]:
        path = [bytes(changes.directory)]
        for entry in changes.entries:
            path[entry.node.depth + 1 :] = [entry.node.name]
            node = self._node(entry, path)
            self._count(node)
            self.nodes.append(node)
        listing = encode_listing(self.nodes)
        self._writer.end_frame()
        summary = changes.summarizer.finish()
        state = TreeState(summary, listing, self._stamps, changes.untrusted, changes.taken_ns)
        return [self._writer.store(piece) for piece in listing], state

    def _node(self, entry: Entry, path: list[bytes]) -> Node:
        node, mark, content = entry
        if first := self._links.get(node.link):
            return replace(first, depth=node.depth, name=node.name)
        if content:
            node = replace(node, chunks=self._read(content))
        elif mark:
            assert self._previous
            old = self._old_nodes[self._previous.stamps[mark]]
            self._add_data(sum(chunk.size for chunk in old.chunks if chunk.address != HOLE))
            is_held = all(map(self._writer.holds, old.chunks))
            chunks = old.chunks if is_held else tuple(self._rewrite(old.chunks, b"/".join(path), mark))
            node = replace(node, attributes=old.attributes, chunks=chunks)
        if mark:
            self._stamps[mark] = len(self.nodes)
        if node.link:
            self._links[node.link] = node
        return node

    def _read(self, content: chunking.Content) -> tuple[Chunk, ...]:
        self._require_room(content.data_bytes)
        self._writer.offer(self._old_chunks)  # An iterator, so this happens once.
        if content.size >= _WORTH_SEARCHING_LOWERS:  # The overlay copies a whole file up to change a byte.
            self._writer.offer(self._lower_chunks)
        chunks: list[Chunk] = []
        for part in chunking.split(content):
            if isinstance(part, bytes):
                self._add_data(len(part))
                chunks.append(self._writer.store(part))
            else:
                before = chunks.pop().size if chunks and chunks[-1].address == HOLE else 0
                chunks.append(Chunk(HOLE, before + part))
        return tuple(chunks)

    def _rewrite(self, chunks: Iterable[Chunk], path: bytes, mark: bytes) -> Iterator[Chunk]:
        """Move an unchanged file's chunks out of retired packs.

        The sandbox may have changed the file since it was listed. Such a chunk stays where it is stored.
        """
        self._writer.offer(self._old_chunks)
        with ExitStack() as opened:
            descriptor, position = _open_if_same(opened, path, mark), 0
            for chunk in chunks:
                if self._writer.holds(chunk):
                    yield chunk
                else:
                    data = b"" if descriptor is None else os.pread(descriptor, chunk.size, position)
                    copy = self._writer.store(data) if data else None
                    yield copy if copy and copy.digest == chunk.digest else self._writer.keep(chunk)
                position += chunk.size

    def _add_data(self, size: int) -> None:
        self._require_room(size)
        self.data_bytes += size

    def _require_room(self, size: int) -> None:
        if self.data_bytes + size > self._limits.layer_bytes:
            raise TooLarge(f"{self._label} holds more than the limit of {self._limits.layer_bytes:,} bytes")

    def _count(self, node: Node) -> None:
        limit = self._limits.layer_files
        if len(self.nodes) >= limit:
            raise TooLarge(f"{self._label} holds more than the limit of {limit:,} files")
        self._metadata_bytes += len(node.target) + 32 * len(node.chunks)
        self._metadata_bytes += sum(len(name) + len(value) for name, value in node.attributes.xattrs)
        if self._metadata_bytes > _METADATA_BYTES * limit + self._limits.layer_bytes // 512:
            raise TooLarge(f"{self._label} has too many links, holes or extended attributes to list")


def _open_if_same(opened: ExitStack, path: bytes, mark: bytes) -> int | None:
    """Open a file only if it has this stamp. Links on its path may by now lead anywhere."""
    with suppress(OSError):
        opened.callback(os.close, found := os.open(path, os.O_PATH | os.O_NOFOLLOW))
        if stamp(os.fstat(found)) == mark:
            opened.callback(os.close, descriptor := os.open(f"/proc/self/fd/{found}", os.O_RDONLY))
            return descriptor
    return None


def encode_listing(nodes: list[Node]) -> list[bytes]:
    """Encode nodes in pieces that end at chosen names, so that a new file changes only one piece."""
    pieces, start = [], 0
    for end, node in enumerate(nodes, 1):
        if zlib.crc32(node.name) % _NODES_PER_PIECE == 0 or end in (len(nodes), start + 8 * _NODES_PER_PIECE):
            pieces.append(msgspec.msgpack.encode(nodes[start:end]))
            start = end
    return pieces
