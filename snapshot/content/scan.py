"""Saves a directory as a layer's own tree. Nothing in the directory is trusted."""

import os
import stat
import time
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from snapshot.content import chunking
from snapshot.content.change_detection import may_have_writer, predates_scan
from snapshot.content.walk import Found, Summarizer, TreeSummary, stamp, walk
from snapshot.errors import TooLarge
from snapshot.format.records import HOLE, Attributes, Chunk, Node, Tree, chunks_of, decode_listing
from snapshot.transfer.writer import SpaceWriter

OPAQUE = b"user.overlay.opaque"
_NODES_PER_PIECE = 64
_WORTH_SEARCHING_LOWERS = 256 << 10
_METADATA_BYTES = 128  # of link targets, attributes and chunk lists, for each file that the limit allows


@dataclass(frozen=True)
class Limits:
    """Bounds on an actor's own changes to one layer. Holes do not count."""

    layer_bytes: int = 32 << 30
    layer_files: int = 500_000


class TreeState(msgspec.Struct, array_like=True):
    """The listing and file stamps of a directory that equals a stored tree, to skip unchanged files."""

    summary: TreeSummary
    listing: list[bytes] = []
    stamps: dict[bytes, int] = {}  # to the file's place in the listing
    untrusted: set[bytes] = set()  # stamps that prove nothing while the sandbox lives
    taken_ns: int = 0


@dataclass
class Scan:
    _writer: SpaceWriter
    _label: str
    _limits: Limits
    _trust_stamps: bool = False
    _previous: TreeState | None = None
    _lower_chunks: Iterable[Chunk] = ()  # an iterator, which only a large file makes it read
    nodes: list[Node] = field(default_factory=list)
    data_bytes: int = 0
    _links: dict[int, Node] = field(default_factory=dict)
    _metadata_bytes: int = 0
    _stamps: dict[bytes, int] = field(default_factory=dict)
    _untrusted: set[bytes] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._old_nodes = decode_listing(self._previous.listing) if self._previous else []
        self._old_chunks = chunks_of(self._old_nodes)

    def run(self, directory: Path) -> tuple[Tree, TreeState]:
        taken_ns = time.time_ns()
        summarizer = Summarizer()
        for found in walk(directory):
            summarizer.add(found)
            if node := self._node(found):
                self._count(node)
                self.nodes.append(node)
        listing = encode_listing(self.nodes)
        self._writer.end_frame()
        state = TreeState(summarizer.finish(), listing, self._stamps, self._untrusted, taken_ns)
        return [self._writer.store(piece) for piece in listing], state

    def _node(self, found: Found) -> Node | None:
        depth, name, status, parent = found
        kind = stat.S_IFMT(status.st_mode)
        if kind == stat.S_IFDIR:
            return Node(depth, name, attributes_of(b"/proc/self/fd/%d/%s" % (parent, name), status))
        if kind in (stat.S_IFCHR, stat.S_IFBLK):
            is_whiteout = kind == stat.S_IFCHR and status.st_rdev == 0
            return Node(depth, name, Attributes(kind, 0, 0, 0)) if is_whiteout else None
        if first := self._links.get(status.st_ino):
            return msgspec.structs.replace(first, depth=depth, name=name)
        link = len(self._links) + 1 if status.st_nlink > 1 else 0
        if kind == stat.S_IFREG:
            attributes, chunks = (self._trust_stamps and self._unchanged(status)) or self._read(found)
            self._stamps[stamp(status)] = len(self.nodes)
            node = Node(depth, name, attributes, link, chunks=chunks)
        else:
            target = os.readlink(name, dir_fd=parent) if kind == stat.S_IFLNK else b""
            node = Node(depth, name, _plain_attributes(status), link, target)
        if link:
            self._links[status.st_ino] = node
        return node

    def _unchanged(self, status: os.stat_result) -> tuple[Attributes, tuple[Chunk, ...]] | None:
        previous, mark = self._previous, stamp(status)
        if not previous or mark not in previous.stamps or mark in previous.untrusted:
            return None
        node = self._old_nodes[previous.stamps[mark]]
        if not predates_scan(status, previous.taken_ns) or not all(map(self._writer.holds, node.chunks)):
            return None
        self._add_data(sum(chunk.size for chunk in node.chunks if chunk.address != HOLE))
        return node.attributes, node.chunks

    def _read(self, found: Found) -> tuple[Attributes, tuple[Chunk, ...]]:
        size = found.status.st_size
        self._require_room(min(size, found.status.st_blocks * 512))
        self._writer.offer(self._old_chunks)  # An iterator, so this happens once.
        if size >= _WORTH_SEARCHING_LOWERS:  # The overlay copies a whole file up when one byte of it changes.
            self._writer.offer(self._lower_chunks)
        descriptor = os.open(found.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=found.parent)
        try:
            if may_have_writer(descriptor):
                self._untrusted.add(stamp(found.status))
            chunks: list[Chunk] = []
            for part in chunking.split(descriptor, size):
                if isinstance(part, bytes):
                    self._add_data(len(part))
                    chunks.append(self._writer.store(part))
                else:
                    before = chunks.pop().size if chunks and chunks[-1].address == HOLE else 0
                    chunks.append(Chunk(HOLE, before + part))
            return attributes_of(descriptor, found.status), tuple(chunks)
        finally:
            os.close(descriptor)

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


def attributes_of(file: int | bytes, status: os.stat_result) -> Attributes:
    follow = isinstance(file, int)  # A descriptor takes no other setting.
    names = sorted(filter(_is_kept, map(os.fsencode, os.listxattr(file, follow_symlinks=follow))))
    xattrs = tuple((name, os.getxattr(file, name, follow_symlinks=follow)) for name in names)
    return _plain_attributes(status, xattrs)


def _plain_attributes(status: os.stat_result, xattrs: tuple[tuple[bytes, bytes], ...] = ()) -> Attributes:
    mtime_ns = max(-(2**63), min(status.st_mtime_ns, 2**63 - 1))
    return Attributes(status.st_mode, status.st_uid, status.st_gid, mtime_ns, xattrs)


def _is_kept(xattr: bytes) -> bool:
    """Whether to store an extended attribute. Most of the overlay's name inodes of this machine."""
    if xattr.startswith(b"user.overlay."):
        return xattr == OPAQUE or xattr.startswith(b"user.overlay.overlay.")
    return xattr.startswith(b"user.")


def encode_listing(nodes: list[Node]) -> list[bytes]:
    """Encode nodes in pieces that end at chosen names, so that a new file changes only one piece."""
    pieces, start = [], 0
    for end, node in enumerate(nodes, 1):
        if zlib.crc32(node.name) % _NODES_PER_PIECE == 0 or end in (len(nodes), start + 8 * _NODES_PER_PIECE):
            pieces.append(msgspec.msgpack.encode(nodes[start:end]))
            start = end
    return pieces
