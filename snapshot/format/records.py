"""The records of a snapshot, as MessagePack arrays."""

import stat
from collections.abc import Iterable, Iterator
from typing import Annotated, TypeVar

import msgspec
from msgspec import Struct, field

from snapshot.errors import Corrupt, NewerFormat

T = TypeVar("T")

FORMAT = 1
PAGE = 4096
HOLE = -1  # the address of zeros


class Frame(Struct, array_like=True, gc=False):
    """`size` bytes of a space, from `address`, stored as `length` bytes at `offset` of `pack`."""

    address: int
    size: int
    pack: bytes = b""
    offset: int = 0
    length: int = 0
    live: int = 0  # how many of its bytes the snapshot refers to


class Space(Struct, array_like=True):
    """An append-only address space. A child snapshot continues its parent's, so addresses stay valid."""

    frames: list[Frame] = []
    end: int = 0
    sealed_end: int = 0  # frames below belong to sealed trees


class Chunk(Struct, array_like=True, frozen=True, gc=False):
    address: int
    size: int
    digest: bytes = b""


class Attributes(Struct, array_like=True, frozen=True, gc=False):
    mode: Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)]
    uid: int
    gid: int
    mtime_ns: int
    xattrs: tuple[tuple[bytes, bytes], ...] = ()


class Node(Struct, array_like=True, frozen=True, gc=False):
    """One name in a tree. A listing holds them in preorder, siblings sorted by name."""

    depth: int
    name: bytes
    attributes: Attributes
    link: int = 0  # nodes that share a number other than 0 are one inode
    target: bytes = b""
    chunks: tuple[Chunk, ...] = ()

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.attributes.mode)

    @property
    def size(self) -> int:
        return sum(chunk.size for chunk in self.chunks)


def chunks_of(nodes: Iterable[Node]) -> Iterator[Chunk]:
    return (chunk for node in nodes for chunk in node.chunks)


Tree = list[Chunk]  # the pieces of a listing


def identity(tree: Tree) -> bytes:
    return b"".join(piece.digest for piece in tree)


class StoredLayer(Struct, array_like=True):
    space: Space = field(default_factory=Space)
    sealed: list[Tree] = []  # topmost first
    own: Tree = []
    root: Attributes | None = None
    linked: bool = False  # `own` has hard links, which an overlay would split if it were sealed

    def seal(self) -> "StoredLayer":
        """The same content, with its own tree moved to the read-only (sealed) trees below it."""
        space = Space(self.space.frames, self.space.end, self.space.end)
        # An overlay refuses one directory twice, and the upper of two equal trees hides the lower.
        below = [tree for tree in self.sealed if identity(tree) != identity(self.own)]
        return StoredLayer(space, [self.own, *below] if self.own else below, [], self.root)


class RamFile(Struct, array_like=True):
    size: int
    table: list[Chunk]  # the pieces of its page table
    edits: Chunk | None = None  # lines to write over those pages

    def pieces(self) -> list[Chunk]:
        return [*self.table, self.edits] if self.edits else self.table


class Ram(Struct, array_like=True):
    space: Space = field(default_factory=Space)
    files: dict[bytes, RamFile] = {}


class Manifest(Struct, array_like=True):
    snapshot: str = ""
    meta: bytes = b""
    ram: Ram | None = None
    layers: dict[str, StoredLayer] = {}
    logs: StoredLayer = field(default_factory=StoredLayer)
    log_sizes: dict[bytes, int] = {}
    written: dict[bytes, int] = {}  # by pack: the bytes that this snapshot or an ancestor put there

    def frames(self) -> Iterator[Frame]:
        for part in filter(None, (self.ram, *self.layers.values(), self.logs)):
            yield from part.space.frames


def encode_manifest(manifest: Manifest) -> bytes:
    return bytes([FORMAT]) + msgspec.msgpack.encode(manifest)


def decode_manifest(data: bytes) -> Manifest:
    if data and data[0] > FORMAT:
        raise NewerFormat(f"the snapshot has format {data[0]} and this release reads up to {FORMAT}; upgrade")
    return _decode(data[1:], Manifest)


def decode_listing(pieces: list[bytes]) -> list[Node]:
    nodes = [node for piece in pieces for node in _decode(piece, list[Node])]
    deepest = 0
    for node in nodes:
        check_name(node.name)
        if not 0 <= node.depth <= deepest:
            raise Corrupt("a listing has an entry with no parent")
        deepest = node.depth + node.is_directory
    return nodes


def check_name(name: bytes) -> None:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise Corrupt(f"{name!r} is not a file name")


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Corrupt(f"a record cannot be parsed: {error}") from error
