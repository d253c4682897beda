"""Lists a directory, and finds the files that changed since it was last saved. Nothing in it is trusted."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from snapshot.content.change_detection import may_have_writer, predates_scan
from snapshot.content.chunking import Content
from snapshot.content.walk import Summarizer, TreeSummary, stamp, walk
from snapshot.format.records import Attributes, Node

OPAQUE = b"user.overlay.opaque"


class TreeState(msgspec.Struct, array_like=True):
    """The listing and file stamps of a directory that equals a stored tree, to skip unchanged files."""

    summary: TreeSummary
    listing: list[bytes] = []
    stamps: dict[bytes, int] = {}  # to the file's place in the listing
    untrusted: set[bytes] = set()  # stamps that prove nothing while the sandbox lives
    taken_ns: int = 0

    def proves_unchanged(self, mark: bytes, status: os.stat_result) -> bool:
        return mark in self.stamps and mark not in self.untrusted and predates_scan(status, self.taken_ns)


class Entry(NamedTuple):
    node: Node  # with no chunks
    stamp: bytes = b""  # of a regular file, at the first of its names
    content: Content | None = None  # if that file may have changed


class Changes:
    """One pass over a directory. An entry's content can be read until the next entry is asked for."""

    def __init__(self, directory: Path, previous: TreeState | None) -> None:
        self.directory = directory
        self.taken_ns = time.time_ns()
        self.root = attributes_of(bytes(directory), os.lstat(directory))
        self.summarizer = Summarizer()
        self.untrusted: set[bytes] = set()
        self.entries: Iterable[Entry] = self._list(previous)

    def _list(self, previous: TreeState | None) -> Iterator[Entry]:
        links: dict[int, int] = {}
        for found in walk(self.directory):
            self.summarizer.add(found)
            depth, name, status, parent = found
            kind = stat.S_IFMT(status.st_mode)
            if kind == stat.S_IFDIR:
                yield Entry(Node(depth, name, attributes_of(b"/proc/self/fd/%d/%s" % (parent, name), status)))
                continue
            if kind in (stat.S_IFCHR, stat.S_IFBLK):
                if kind == stat.S_IFCHR and status.st_rdev == 0:  # A whiteout.
                    yield Entry(Node(depth, name, Attributes(kind, 0, 0, 0)))
                continue
            is_repeated = status.st_nlink > 1 and status.st_ino in links
            link = links.setdefault(status.st_ino, len(links) + 1) if status.st_nlink > 1 else 0
            target = os.readlink(name, dir_fd=parent) if kind == stat.S_IFLNK else b""
            node = Node(depth, name, _plain_attributes(status), link, target)
            if kind != stat.S_IFREG or is_repeated:
                yield Entry(node)
            elif previous and previous.proves_unchanged(mark := stamp(status), status):
                yield Entry(node, mark)
            else:
                yield from self._opened(node, status, parent)

    def _opened(self, node: Node, status: os.stat_result, parent: int) -> Iterator[Entry]:
        descriptor = os.open(node.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        try:
            if may_have_writer(descriptor):
                self.untrusted.add(stamp(status))
            node = msgspec.structs.replace(node, attributes=attributes_of(descriptor, status))
            data_bytes = min(status.st_size, status.st_blocks * 512)
            yield Entry(node, stamp(status), Content(descriptor, 0, status.st_size, data_bytes))
        finally:
            os.close(descriptor)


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
