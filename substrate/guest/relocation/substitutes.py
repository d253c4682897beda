"""Finds or makes the named files that take the place of deleted ones, and removes those that it made."""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter

from ..relocator import HIDDEN, remove_copies
from . import Refused
from .descriptions import Description
from .holdings import DeletedFile, names
from .process import CHUNK, Process

_LIKENESS = attrgetter("st_mode", "st_mtime_ns", "st_size")


def find_other_names(files: list[DeletedFile], *, search: bool) -> None:
    """Find deleted files that are still linked, and so must not be copied. `search` looks everywhere."""
    for file in files:
        if _is_folder(file):
            file.substitute = _find_rebuilt_folder(file)
        elif names(file.path, file.inode):
            file.substitute = file.path
    for folder in {file.folder for file in files if search}:
        wanted = [
            file for file in files if file.folder == folder and not file.substitute and not _is_folder(file)
        ]
        for entry in _entries(folder) if wanted else ():
            for file in wanted:
                if not file.substitute and _is_same_file(file, entry):
                    file.substitute = entry.path
            if all(file.substitute for file in wanted):
                break


def _is_folder(file: DeletedFile) -> bool:
    return file.status is not None and stat.S_ISDIR(file.status.st_mode)


def _is_same_file(file: DeletedFile, entry: os.DirEntry[str]) -> bool:
    """In a user namespace, a new link to an inherited file has an inode number of its own."""
    if entry.inode() == file.inode:
        return True
    ours, theirs = file.status, entry.stat(follow_symlinks=False)
    if not ours or _LIKENESS(ours) != _LIKENESS(theirs):
        return False
    with suppress(OSError):  # Change the one, and look at the other.
        os.chmod(file.link, ours.st_mode ^ stat.S_ISVTX)
        changed = os.lstat(entry.path).st_mode != theirs.st_mode
        os.chmod(file.link, ours.st_mode)
        return changed
    return False


def _find_rebuilt_folder(file: DeletedFile) -> str:
    """The worker rebuilds an inherited folder to rename it. Unlike a deleted one, that takes new files."""
    marker = f"{HIDDEN}-{os.urandom(8).hex()}"
    with suppress(FileNotFoundError), _keeping_times(file.link):
        os.close(os.open(f"{file.link}/{marker}", os.O_CREAT | os.O_EXCL))
        try:
            if os.path.exists(f"{file.path}/{marker}"):
                return file.path
            for entry in _entries(file.folder):
                if entry.name == marker:
                    return os.path.dirname(entry.path)
        finally:
            os.unlink(f"{file.link}/{marker}")
    return ""


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """All that is in a kept folder, but for other kept folders."""
    device, pending = os.stat(folder).st_dev, [folder]
    while pending:
        for entry in list(os.scandir(pending.pop())):
            if not entry.is_dir(follow_symlinks=False):
                yield entry
            elif entry.stat().st_dev == device:
                pending.append(entry.path)


class Copies:
    def __init__(self) -> None:
        self._folders: set[str] = set()
        self._made: list[DeletedFile] = []

    def make(self, file: DeletedFile, descriptions: list[Description], processes: list[Process]) -> None:
        kind = stat.S_IFMT(file.status.st_mode) if file.status else stat.S_IFREG
        path = f"{self._hidden_folder(file.folder)}/{file.inode}"
        if kind == stat.S_IFDIR:
            os.mkdir(path)
        elif kind == stat.S_IFIFO:
            os.mkfifo(path)
        elif kind == stat.S_IFREG:
            _copy_file(file, descriptions, processes, path)
        else:
            raise Refused(f"{file} is a link or a socket")
        if file.status:
            os.chown(path, file.status.st_uid, file.status.st_gid)
            os.chmod(path, stat.S_IMODE(file.status.st_mode))
            os.utime(path, ns=(file.status.st_atime_ns, file.status.st_mtime_ns))
        file.substitute = path
        self._made.append(file)

    def remove(self) -> None:
        for file in self._made:
            if os.path.isdir(file.substitute):
                with suppress(OSError):  # Its parent may be gone too.
                    _delete_beside(file.substitute, os.path.dirname(file.path))
        for folder in self._folders:
            with _keeping_times(folder):
                remove_copies(folder)

    def _hidden_folder(self, folder: str) -> str:
        if folder not in self._folders:
            with _keeping_times(folder):
                remove_copies(folder)
                os.mkdir(f"{folder}/{HIDDEN}")
            self._folders.add(folder)
        return f"{folder}/{HIDDEN}"


def move_unread_bytes(file: DeletedFile, descriptions: list[Description], cleanup: ExitStack) -> None:
    """Move a FIFO's content to its substitute, held open until `cleanup`, so that any open succeeds."""
    substitute = os.open(file.substitute, os.O_RDWR | os.O_NONBLOCK)
    cleanup.callback(os.close, substitute)
    if reader := next((each for each in descriptions if each.is_readable), None):
        size = fcntl.fcntl(reader.descriptor, fcntl.F_GETPIPE_SZ)
        fcntl.fcntl(substitute, fcntl.F_SETPIPE_SZ, size)
        os.set_blocking(reader.descriptor, False)
        with suppress(BlockingIOError):
            os.write(substitute, os.read(reader.descriptor, size))


def _copy_file(
    file: DeletedFile, descriptions: list[Description], processes: list[Process], path: str
) -> None:
    mapped = [
        (each, mapping) for each in processes for mapping in each.holdings.mappings if mapping.file is file
    ]
    with open(path, "xb") as copy:
        if not file.status:
            # Only the mapped parts can be reached. Shared ones go last, since they show the file as it is.
            for process, mapping in sorted(mapped, key=lambda pair: pair[1].shared):
                for offset, data in process.read(mapping):
                    copy.seek(mapping.offset + offset)
                    copy.write(data)
            return
        copy.truncate(file.status.st_size)
        # gVisor can open a deleted file for reading only if someone already has. If not, nobody can read it.
        if mapped or any(description.is_readable for description in descriptions):
            with open(file.link, "rb", buffering=0) as source:
                while data := source.read(CHUNK):
                    if data.count(0) < len(data):
                        copy.write(data)
                    else:
                        copy.seek(len(data), os.SEEK_CUR)


def _delete_beside(folder: str, parent: str) -> None:
    """Move the folder into `parent` and delete it, so that its `..` leads where it did."""
    with _keeping_times(parent):
        os.rename(folder, last_name := f"{parent}/{HIDDEN}-{os.urandom(8).hex()}")
        os.rmdir(last_name)


@contextmanager
def _keeping_times(folder: str) -> Iterator[None]:
    before = os.stat(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
