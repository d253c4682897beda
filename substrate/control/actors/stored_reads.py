"""Answers `ReadFile` from an actor's snapshot, in the form that its guest would use."""

from __future__ import annotations

import asyncio
import os
import posixpath
import stat
import tarfile
from collections.abc import AsyncIterator
from contextlib import aclosing

from snapshot.stored_files import Entry, StoredFiles
from substrate.errors import InvalidArgument, IsAFolder, Missing

MESSAGE_BYTES = 1 << 20
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
_KINDS = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE, stat.S_IFREG: tarfile.REGTYPE}


async def read(files: StoredFiles, path: str, *, archive: bool, member: str = "") -> AsyncIterator[bytes]:
    """A file's content, or a tar archive of a file or folder. Raises NotStored before it yields anything.

    With `member`, it has that name in the archive, which is left open for more.
    """
    try:
        entry = files.find(os.fsencode(path))
    except FileNotFoundError:
        raise Missing(f"{path} is not among the actor's stored files") from None
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}") from None
    if not archive and entry.node.is_directory:
        raise IsAFolder(f"{path} is a folder")
    if not archive and not stat.S_ISREG(entry.node.attributes.mode):
        raise InvalidArgument(f"{path} is not a plain file")
    name = member or posixpath.basename(posixpath.normpath(path)) or "."
    pending = bytearray()
    async for piece in _pack(files, entry, name) if archive else files.read([entry]):
        pending += piece
        while len(pending) >= MESSAGE_BYTES:
            yield bytes(pending[:MESSAGE_BYTES])
            del pending[:MESSAGE_BYTES]
    if archive and not member:
        pending += END_OF_ARCHIVE
    if pending:
        yield bytes(pending)


async def _pack(files: StoredFiles, top: Entry, name: str) -> AsyncIterator[bytes]:
    members = await asyncio.to_thread(_members, top, name)
    async with aclosing(files.read([entry for _, size, entry in members if size])) as contents:
        for header, size, _ in members:
            yield header
            left = size
            while left:
                yield (piece := await anext(contents))
                left -= len(piece)
            yield bytes(-size % tarfile.BLOCKSIZE)


def _members(top: Entry, name: str) -> list[tuple[bytes, int, Entry]]:
    """The archive's members, each as its header, the size of its data and its entry."""
    members = []
    first_names: dict[tuple[int, int], str] = {}
    for path, entry in top.walk(os.fsencode(name)):
        node, member = entry.node, tarfile.TarInfo(os.fsdecode(path))
        member.mode, member.mtime = stat.S_IMODE(node.attributes.mode), node.attributes.mtime_ns // 10**9
        member.type = _KINDS.get(stat.S_IFMT(node.attributes.mode), tarfile.FIFOTYPE)
        member.size, member.linkname = node.size, os.fsdecode(node.target)
        if node.link and member.isreg():
            first = first_names.setdefault((id(entry.space), node.link), member.name)
            if first != member.name:
                member.type, member.size, member.linkname = tarfile.LNKTYPE, 0, first
        members.append((member.tobuf(tarfile.PAX_FORMAT), member.size, entry))
    return members
