"""Builds a tree on disk.

Files are made and filled under numbers in a flat folder, then moved into place. So no path from a listing is
ever resolved, however deep the tree or wherever its links point.
"""

import errno
import os
import stat
import time
from pathlib import Path

import numpy as np

from snapshot.content.changes import TreeState
from snapshot.content.walk import Cursor, Summarizer, remove_tree, stamp, walk
from snapshot.errors import Corrupt
from snapshot.format.records import HOLE, Attributes, Node, Space, Tree, decode_listing
from snapshot.threads import DISK, in_thread
from snapshot.transfer.reader import Ranges, Reader

_SPECIAL = (stat.S_IFCHR, stat.S_IFIFO, stat.S_IFSOCK)


async def restore_tree(reader: Reader, space: Space, tree: Tree, directory: Path) -> TreeState:
    directory.mkdir()
    if not tree:
        return TreeState(Summarizer().finish())
    listing = await reader.chunks(space, tree)
    build = await in_thread(DISK, _Build, listing, directory)
    await reader.fill(space, await in_thread(DISK, build.create), build.staged)
    await in_thread(DISK, build.arrange)
    return await in_thread(DISK, observe, directory, listing)


def observe(directory: Path, listing: list[bytes]) -> TreeState:
    """The state of a directory that was just made to equal `listing`."""
    summarizer, stamps = Summarizer(), {}
    for index, found in enumerate(walk(directory)):
        summarizer.add(found)
        if stat.S_ISREG(found.status.st_mode):
            stamps[stamp(found.status)] = index
    return TreeState(summarizer.finish(), listing, stamps, taken_ns=time.time_ns())


class _Build:
    def __init__(self, listing: list[bytes], directory: Path) -> None:
        self._nodes = decode_listing(listing)
        self._directory = directory
        self._staging = directory.with_name(directory.name + ".staging")
        self._prefix = bytes(self._staging)
        self._first_of_link: dict[int, int] = {}

    def staged(self, index: int) -> bytes:
        return b"%s/%d" % (self._prefix, index)

    def create(self) -> Ranges:
        self._staging.mkdir()
        ranges = []
        for index, node in enumerate(self._nodes):
            if node.is_directory or (node.link and self._first_of_link.setdefault(node.link, index) != index):
                continue
            _create(self.staged(index), node)
            position = 0
            for chunk in node.chunks:
                if chunk.address != HOLE:
                    ranges.append((chunk.address, chunk.size, index, position))
                position += chunk.size
        return np.array(ranges, np.int64)

    def arrange(self) -> None:
        with Cursor(self._directory) as cursor:
            entered: list[Node] = []

            def climb_to(depth: int) -> None:
                while len(entered) > depth:
                    apply_attributes(cursor.descriptor, entered.pop().attributes)
                    cursor.up()

            for index, node in enumerate(self._nodes):
                climb_to(node.depth)
                if node.is_directory:
                    os.mkdir(node.name, 0o700, dir_fd=cursor.descriptor)
                    cursor.down(node.name)
                    entered.append(node)
                    continue
                if entered and stat.S_ISCHR(node.attributes.mode):
                    # Unless a directory has this mark or a twin below, the overlay lists its whiteouts.
                    os.setxattr(cursor.descriptor, "user.overlay.origin", b"")
                source = self.staged(self._first_of_link.get(node.link, index))
                apply_attributes(source, node.attributes)
                if node.link:
                    os.link(source, node.name, dst_dir_fd=cursor.descriptor, follow_symlinks=False)
                else:
                    os.rename(source, node.name, dst_dir_fd=cursor.descriptor)
            climb_to(0)
        remove_tree(self._staging)


def _create(path: bytes, node: Node) -> None:
    kind = stat.S_IFMT(node.attributes.mode)
    if kind == stat.S_IFREG:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if node.chunks and node.chunks[-1].address == HOLE:
                os.ftruncate(descriptor, node.size)
        finally:
            os.close(descriptor)
    elif node.chunks:
        raise Corrupt("a listing gives data to something that is not a file")
    elif kind == stat.S_IFLNK:
        os.symlink(node.target, path)
    elif kind in _SPECIAL:
        os.mknod(path, kind, 0)
    else:
        raise Corrupt(f"a listing has a file of the unknown kind {kind:o}")


def apply_attributes(file: int | bytes, attributes: Attributes) -> None:
    follow = not stat.S_ISLNK(attributes.mode)
    try:
        os.chown(file, attributes.uid, attributes.gid, follow_symlinks=follow)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL):  # an owner that this namespace does not map
            raise
    if follow:
        for name, value in attributes.xattrs:
            os.setxattr(file, name, value)
        os.chmod(file, stat.S_IMODE(attributes.mode))
    os.utime(file, ns=(attributes.mtime_ns, attributes.mtime_ns), follow_symlinks=follow)
