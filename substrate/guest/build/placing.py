"""Writes a stream of files to its destination, by the rules of Docker's COPY and ADD."""

from __future__ import annotations

import os
import posixpath
import shutil
import stat
import tarfile
from contextlib import suppress
from typing import IO

from .. import tar_reader
from . import CONTENT, StepError, modes

Owner = tuple[int, int]

SCRATCH = "/.ax-source"
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def make_folder(path: str, owner: Owner | None = None) -> list[str]:
    """Make the folder and its parents. Returns those that are new, outermost first."""
    if os.path.isdir(path := os.path.realpath(path)):
        return []
    if os.path.lexists(path):
        raise StepError(f"{path} is not a folder")
    made = make_folder(os.path.dirname(path), owner)
    os.mkdir(path, 0o755)
    if owner:
        os.chown(path, *owner)
    return [*made, path]


def clear(path: str) -> None:
    """Remove whatever is at `path`. A mount point is only emptied."""
    if os.path.islink(path) or not os.path.isdir(path):
        with suppress(FileNotFoundError):
            os.unlink(path)
    else:
        shutil.rmtree(path, ignore_errors=True)


class Placer:
    """With no `owner` or `mode`, each file keeps its own. `unpack` opens sources that are tar archives."""

    def __init__(self, destination: str, owner: Owner | None, mode: str, unpack: bool) -> None:
        self._destination, self._owner, self._mode, self._unpack = destination, owner, mode, unpack
        self._folders: set[str] = set()  # Known to exist.
        self._folder_times: dict[str, float] = {}

    def place(self, stream: IO[bytes]) -> None:
        is_taken = False  # Whether the destination has become a source's new name.
        with tarfile.open(fileobj=stream, mode="r|", bufsize=tar_reader.BUFFER) as files:
            for member in files:
                kind, _, name = member.name.partition("/")
                if is_taken:
                    raise StepError(f"there are several sources, so write {self._destination}/ with a slash")
                if kind == CONTENT:
                    if member.islnk():
                        member.linkname = member.linkname.partition("/")[2]
                    self._put_inside(files, member, name)
                    continue
                if self._unpack:
                    self._put(files, member, SCRATCH)
                    if self._put_archive(SCRATCH):
                        continue
                is_taken = not (self._destination.endswith("/") or os.path.isdir(self._destination))
                path = os.path.realpath(self._destination) if is_taken else self._inside(name)
                if self._unpack:
                    self._make_room(path)
                    shutil.move(SCRATCH, path)
                    self._set_attributes(member, path)
                else:
                    self._put(files, member, path)
        for path, time in self._folder_times.items():
            os.utime(path, (time, time))

    def _put_archive(self, path: str) -> bool:
        """Unpack and remove the file if it is an archive, which only its content shows."""
        if not tarfile.is_tarfile(path):
            return False
        with tarfile.open(path, mode="r|*", bufsize=tar_reader.BUFFER) as files:
            if not files.firstmember:  # type: ignore[attr-defined]
                return False  # Any file that starts with zeros passes for an empty archive.
            for member in files:
                self._put_inside(files, member, member.name)
        os.unlink(path)
        return True

    def _inside(self, name: str) -> str:
        return posixpath.join(self._destination, posixpath.normpath("/" + name.lstrip("/")).lstrip("/"))

    def _put_inside(self, files: tarfile.TarFile, member: tarfile.TarInfo, name: str) -> None:
        if (path := self._inside(name)) == self._inside(""):
            self._make_folder(self._destination)
        else:
            self._put(files, member, path)

    def _put(self, files: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        if member.isdir():
            self._make_folder(path)
            self._folder_times[path] = member.mtime
            if not os.path.islink(path):  # Such as /bin, whose files go where it leads.
                self._set_attributes(member, path)
        elif member.isreg():
            self._make_folder(os.path.dirname(path))
            try:
                file = os.open(path, _NEW_FILE, 0o600)
            except FileExistsError:
                self._make_room(path)
                file = os.open(path, _NEW_FILE, 0o600)
            try:
                tar_reader.write_content(files, member, file)
                self._set_attributes(member, file)
            finally:
                os.close(file)
        elif member.issym():
            self._make_room(path)
            os.symlink(member.linkname, path)
            os.lchown(path, *(self._owner or (member.uid, member.gid)))
        elif member.islnk() and (first := self._inside(member.linkname)) != path:
            self._make_room(path)
            os.link(first, path, follow_symlinks=False)
            for name in () if os.path.islink(path) else (first, path):
                self._set_attributes(member, name)  # gVisor gives a file to whoever links it.

    def _make_folder(self, path: str) -> None:
        if path not in self._folders:
            make_folder(path, self._owner)
            self._folders.add(path)

    def _make_room(self, path: str) -> None:
        self._make_folder(os.path.dirname(path))
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                raise StepError(f"{path} is a folder, so a file cannot replace it")
            os.unlink(path)
            self._folders.discard(path)

    def _set_attributes(self, member: tarfile.TarInfo, file: str | int) -> None:
        os.chown(file, *(self._owner or (member.uid, member.gid)))  # First, since it clears setuid bits.
        mode = member.mode & 0o7777
        os.chmod(file, modes.apply(self._mode, mode, is_folder=member.isdir()) if self._mode else mode)
