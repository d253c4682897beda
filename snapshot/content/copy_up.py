"""Rebuilds a folder of a mounted overlay in the upper layer alone, so that it can be renamed.

The kernel refuses to rename a folder that a lower layer has a part of, unless it may record a redirect, and
a user namespace may not.
"""

import errno
import os
import secrets
import stat
from collections.abc import Callable

from snapshot.content.changes import attributes_of
from snapshot.content.restore import apply_attributes
from snapshot.content.walk import Cursor, remove_tree, walk
from snapshot.errors import SnapshotError
from snapshot.format.records import Attributes

OnFolder = Callable[[os.stat_result, int], None]


def copy_up_folder(parent: int, name: bytes, on_folder: OnFolder, is_wanted: Callable[[], bool]) -> None:
    """Make a folder renamable. Nothing else may change names in the overlay meanwhile.

    Files keep their inodes, and folders do not.
    `on_folder` gets each old folder's status, and a descriptor of the new one that is good for that call.
    After an OSError the folder is as it was. After a SnapshotError its entries are split between two.
    """
    folder = f"/proc/self/fd/{parent}/{os.fsdecode(name)}"
    rebuilt = f"/proc/self/fd/{parent}/.ax-renaming-{secrets.token_hex(8)}"
    if is_inherited := not _try_rename(folder, rebuilt):
        _prepare(folder, rebuilt, is_wanted)
    try:
        if is_inherited:
            _move_files(folder, rebuilt, on_folder)
            remove_tree(folder)
        os.rename(rebuilt, folder)
    except OSError as error:
        raise SnapshotError(f"cannot finish moving a folder on this node's disk: {error.strerror}") from error


def _try_rename(source: str, target: str) -> bool:
    """Rename, or return False if the overlay refuses to."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _prepare(source: str, target: str, is_wanted: Callable[[], bool]) -> None:
    """Copy the files up and make the new folders: the slow part, which changes nothing visible."""
    device = os.lstat(source).st_dev
    os.mkdir(target, 0o700)
    try:
        with Cursor(target) as twin:
            for depth, name, status, parent in walk(source):
                if not is_wanted():
                    raise InterruptedError(errno.EINTR, "the rename is no longer wanted")
                while twin.depth > depth:
                    twin.up()
                if not stat.S_ISDIR(status.st_mode):
                    # A link copies it up and, unlike utime or chown, changes only its ctime.
                    os.link(name, name, src_dir_fd=parent, dst_dir_fd=twin.descriptor, follow_symlinks=False)
                    os.unlink(name, dir_fd=twin.descriptor)
                elif status.st_dev == device:
                    os.mkdir(name, 0o700, dir_fd=twin.descriptor)
                    twin.down(name)
                else:
                    raise OSError(errno.EXDEV, "another kept folder is inside it")
    except OSError:
        remove_tree(target)
        raise


def _move_files(source: str, target: str, on_folder: OnFolder) -> None:
    with Cursor(target) as twin:
        top = os.lstat(source)
        entered: list[Attributes] = [attributes_of(os.fsencode(source), top)]

        def climb_to(depth: int) -> None:
            while twin.depth > depth:
                apply_attributes(twin.descriptor, entered.pop())
                twin.up()

        on_folder(top, twin.descriptor)
        for depth, name, status, parent in walk(source):
            climb_to(depth)
            if stat.S_ISDIR(status.st_mode):
                entered.append(attributes_of(b"/proc/self/fd/%d/%s" % (parent, name), status))
                twin.down(name)
                on_folder(status, twin.descriptor)
            else:
                os.rename(name, name, src_dir_fd=parent, dst_dir_fd=twin.descriptor)
        climb_to(0)
        apply_attributes(twin.descriptor, entered.pop())
