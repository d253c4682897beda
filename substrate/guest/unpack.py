"""Unpacks an uploaded tar stream in the sandbox, with few system calls for each plain file."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from tarfile import TarFile, TarInfo, tar_filter

from .archive import PIECE
from .tar_reader import open_stream, write_content

Owner = tuple[int, int]


def unpack(folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with open_stream(iter(lambda: os.read(0, PIECE), b"")) as archive:
        archive.extractall(folder, _write_plain_files(archive, folder), filter=_as_ours)


def _write_plain_files(archive: TarFile, folder: str) -> Iterator[TarInfo]:
    """Write the plain files of folders that `tarfile` has checked and made, and yield the other members."""
    checked: set[str] = set()
    os.umask(umask := os.umask(0))
    owner = (0, os.getgid()) if os.geteuid() == 0 else None

    def checked_parent(member: TarInfo) -> str | None:
        parent, _, leaf = member.name.rpartition("/")
        return parent if member.isreg() and parent in checked and leaf not in ("", ".", "..") else None

    for parent, members in groupby(archive, checked_parent):
        if parent is None:
            for member in members:
                yield member
                if member.issym() or member.islnk():  # A checked name may now lead elsewhere.
                    checked.clear()
                else:
                    checked.add(member.name if member.isdir() else member.name.rpartition("/")[0])
            continue
        opened = os.open(f"{folder}/{parent}", os.O_PATH)  # gVisor would check a path again for each file.
        try:
            old = None
            for member in members:  # Files are as a rule all new, or all there.
                file, old = _open_to_write(opened, member, expect_old=old is not None)
                _write_file(archive, member, file, old, umask, owner)
        except OSError as error:
            error.filename = f"{folder}/{member.name}"
            raise
        finally:
            os.close(opened)


def _write_file(
    archive: TarFile, member: TarInfo, file: int, old: os.stat_result | None, umask: int, owner: Owner | None
) -> None:
    mode = member.mode & 0o777
    try:
        write_content(archive, member, file)
        try:
            if owner and old and owner != (old.st_uid, old.st_gid):
                os.fchown(file, *owner)
            if mode != (stat.S_IMODE(old.st_mode) if old else mode & ~umask):
                os.fchmod(file, mode)
        except PermissionError:
            return  # Another user's file, which we may only write.
    finally:
        os.close(file)


def _open_to_write(folder: int, member: TarInfo, *, expect_old: bool) -> tuple[int, os.stat_result | None]:
    """Also gives an older file's status. That is written in place, unless it is any kind of link."""
    name = member.name.rpartition("/")[2]
    while True:
        if not expect_old:
            with suppress(FileExistsError):
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                return os.open(name, flags, member.mode & 0o777, dir_fd=folder), None
        expect_old = False
        try:
            old = os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            continue
        if not _is_link(old):
            # ext4 flushes a file that was emptied as it is closed. One write covers a small one anyway.
            emptying = 0 if old.st_size <= member.size <= PIECE else os.O_TRUNC
            return os.open(name, os.O_WRONLY | os.O_NOFOLLOW | emptying, dir_fd=folder), old
        os.unlink(name, dir_fd=folder)


def _is_link(status: os.stat_result) -> bool:
    """Whether writing to its name would change what another name holds."""
    return stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1)


def _as_ours(member: TarInfo, folder: str) -> TarInfo:
    parent = tar_filter(member.replace(name=os.path.dirname(member.name.rstrip("/"))), folder)
    earlier = os.path.join(folder, parent.name, os.path.basename(member.name))
    is_own_link = member.islnk() and member.linkname == member.name
    is_link = os.path.lexists(earlier) and _is_link(os.lstat(earlier))
    if (member.issym() or member.islnk()) and not is_link and os.path.isdir(earlier):
        raise IsADirectoryError(f"{earlier} is a folder, so a link cannot replace it")
    if is_link and not (member.isdir() or is_own_link):  # It is replaced, wherever it leads.
        os.unlink(earlier)
    elif member.islnk() and not is_own_link and os.path.isfile(earlier):
        os.unlink(earlier)  # Or `tarfile` would look back in the stream for the content.
    checked = tar_filter(member, folder)
    return checked.replace(mode=member.mode & 0o777, uid=os.getuid(), gid=os.getgid(), uname="", gname="")
