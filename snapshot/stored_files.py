"""Reads a snapshot's files and logs straight from the store. No path is ever looked up on the local disk."""

import errno
import os
import stat
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from snapshot.content.flatten import flatten
from snapshot.format.records import Attributes, Node, Space, StoredLayer, chunks_of, decode_listing
from snapshot.repository import Repository
from snapshot.threads import DISK, in_thread
from snapshot.transfer.reader import Reader

_BATCH_BYTES = 4 << 20
_LOG_BATCH_BYTES = 1 << 20
_MAX_LINKS = 40  # As in Linux.
_FOLDER = Attributes(stat.S_IFDIR | 0o755, 0, 0, 0)


class NotStored(Exception):
    """The path leads out of the snapshot's layers."""


@dataclass(eq=False)
class Entry:
    node: Node
    space: Space | None  # None for a folder that only leads to a layer.
    children: dict[bytes, "Entry"] = field(default_factory=dict)

    def walk(self, name: bytes) -> Iterator[tuple[bytes, "Entry"]]:
        """This entry under `name`, then all below it in preorder. Links are not followed."""
        pending = [(name, self)]
        while pending:
            path, entry = pending.pop()
            yield path, entry
            pending += [(path + b"/" + name, entry.children[name]) for name in sorted(entry.children)[::-1]]


@dataclass
class StoredFiles:
    """The layers, each at its mount path. Files that only the image has are not among them."""

    _reader: Reader
    _root: Entry
    mounts: list[str]

    @classmethod
    async def open(cls, repository: Repository, snapshot: str) -> "StoredFiles":
        reader, root = Reader(repository), _folder(None)
        manifest = await reader.manifest(snapshot)
        for mount, layer in sorted(manifest.layers.items()):  # An inner layer covers what an outer has there.
            listings = [await reader.chunks(layer.space, tree) for tree in (layer.own, *layer.sealed)]
            *parents, name = os.fsencode(mount).strip(b"/").split(b"/")
            parent = root
            for step in parents:
                if step not in parent.children or not parent.children[step].node.is_directory:
                    parent.children[step] = _folder(None)
                parent = parent.children[step]
            parent.children[name] = await in_thread(DISK, _merge, layer, listings)
        return cls(reader, root, sorted(manifest.layers))

    def find(self, path: bytes) -> Entry:
        """Follows links as the sandbox would. Raises NotStored, or OSError as `open` would."""
        trail, names, links = [self._root], path.split(b"/")[::-1], 0
        while names:
            name, folder = names.pop(), trail[-1]
            if not folder.node.is_directory:
                raise _error(errno.ENOTDIR, path)
            if name == b"..":
                trail = trail[:-1] or trail
            elif name in (b"", b"."):
                continue
            elif (entry := folder.children.get(name)) is None:
                raise NotStored if folder.space is None else _error(errno.ENOENT, path)
            elif not stat.S_ISLNK(entry.node.attributes.mode):
                trail.append(entry)
            elif (links := links + 1) > _MAX_LINKS:
                raise _error(errno.ELOOP, path)
            else:
                trail = trail[:1] if entry.node.target.startswith(b"/") else trail
                names += entry.node.target.split(b"/")[::-1]
        if trail[-1].space is None:
            raise NotStored
        return trail[-1]

    async def read(self, entries: list[Entry]) -> AsyncGenerator[bytes, None]:
        """The files' contents in order, a few MiB from the store at a time. No piece spans two files."""
        for space, files in groupby((entry for entry in entries if entry.space), lambda entry: entry.space):
            chunks = chunks_of(file.node for file in files)
            async for batch in self._reader.stream(space or Space(), chunks, _BATCH_BYTES):
                for piece in batch:
                    yield piece


async def log_sizes(repository: Repository, snapshot: str) -> dict[str, int]:
    manifest = await Reader(repository).manifest(snapshot, read_ahead=False)
    return {os.fsdecode(name): size for name, size in manifest.log_sizes.items()}


async def read_log(repository: Repository, snapshot: str, name: str, offset: int) -> AsyncGenerator[bytes]:
    """A log's bytes from `offset`. A log that the snapshot lacks is empty."""
    reader = Reader(repository)
    logs = (await reader.manifest(snapshot)).logs
    nodes = decode_listing(await reader.chunks(logs.space, logs.own))
    chunks = {node.name: node.chunks for node in nodes if node.depth == 0}.get(os.fsencode(name), ())
    async for batch in reader.stream(logs.space, chunks, _LOG_BATCH_BYTES, max(offset, 0)):
        yield b"".join(batch)


def _merge(layer: StoredLayer, listings: list[list[bytes]]) -> Entry:
    trail = [_folder(layer.space, layer.root or _FOLDER)]
    for node in flatten([decode_listing(listing) for listing in listings]):
        del trail[node.depth + 1 :]
        trail.append(Entry(node, layer.space))
        if not stat.S_ISCHR(node.attributes.mode):  # A whiteout.
            trail[-2].children[node.name] = trail[-1]
    return trail[0]


def _folder(space: Space | None, attributes: Attributes = _FOLDER) -> Entry:
    return Entry(Node(0, b"", attributes), space)


def _error(code: int, path: bytes) -> OSError:
    return OSError(code, os.strerror(code), os.fsdecode(path))
