"""Chooses the files that a COPY names, and packs them. The client uses it for the build context."""

from __future__ import annotations

import glob
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from . import CONTENT, NAMED, StepError

PIECE = 1 << 20
_KINDS = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}

Member = tuple[tarfile.TarInfo, Iterable[bytes]]


class Ignored(Protocol):
    def matches(self, path: str) -> bool:
        """Whether this path, relative to the root, is left out."""

    def may_match_under(self, dir_path: str) -> bool:
        """Whether something inside a folder that is left out may be kept."""


class Entry(NamedTuple):
    name: str  # In the stream.
    path: str
    status: os.stat_result


def select(root: str, patterns: Iterable[str], ignored: Ignored, *, parents: bool = False) -> Iterator[Entry]:
    """What the patterns name below `root`, which has no link in its path. A wildcard may match nothing.

    With `parents`, each match keeps its path, from the root or from a `/./` in its pattern.
    """
    for pattern in patterns:
        clean = _relative(pattern)
        is_wild = glob.has_magic(clean) and not os.path.lexists(os.path.join(root, clean))
        matches = [clean]
        if is_wild:
            wanted = clean.replace("[^", "[!")
            matches = sorted(glob.glob(wanted, root_dir=root, include_hidden=True, recursive=parents))
        for match in matches:
            path = os.path.realpath(os.path.join(root, match))
            if os.path.commonpath([root, path]) != root:
                raise StepError(f"{match} is a link that leads outside the build context")
            if not os.path.exists(path):
                if is_wild:
                    continue
                raise StepError(f"{pattern} does not exist")
            if parents:
                skipped = len(_parts(pattern.partition("/./")[0])) if "/./" in pattern else 0
                name = posixpath.join(CONTENT, *_parts(match)[skipped:])
            else:
                name = CONTENT if os.path.isdir(path) else f"{NAMED}/{posixpath.basename(match)}"
            real = _relative(os.path.relpath(path, root))
            is_ignored_link = match != real and ignored.matches(match)
            if not is_ignored_link and (entries := list(_walk(name, path, real, ignored))):
                yield from entries
            elif not is_wild:
                raise StepError(f"{pattern} is left out by .dockerignore")


def _relative(path: str) -> str:
    """As in Docker, `..` stops at the root."""
    return posixpath.normpath("/" + path.lstrip("/")).lstrip("/")


def _parts(path: str) -> list[str]:
    return [part for part in _relative(path).split("/") if part]


def _walk(name: str, path: str, relative: str, ignored: Ignored) -> Iterator[Entry]:
    is_ignored = bool(relative) and ignored.matches(relative)
    if is_ignored and not ignored.may_match_under(relative):
        return
    entry = Entry(name, path, os.lstat(path))
    if not is_ignored and stat.S_IFMT(entry.status.st_mode) in _KINDS:
        yield entry
    for child in sorted(os.listdir(path)) if stat.S_ISDIR(entry.status.st_mode) else ():
        inside = posixpath.join(relative, child)
        for kept in _walk(f"{name}/{child}", os.path.join(path, child), inside, ignored):
            if is_ignored:  # The folder is needed after all.
                is_ignored = False
                yield entry
            yield kept


def describe(entry: Entry) -> tarfile.TarInfo:
    member = tarfile.TarInfo(entry.name)
    member.type = _KINDS[stat.S_IFMT(entry.status.st_mode)]
    member.mode, member.mtime = stat.S_IMODE(entry.status.st_mode), int(entry.status.st_mtime)
    member.size = entry.status.st_size if member.isreg() else 0
    member.linkname = os.readlink(entry.path) if member.issym() else ""
    return member


def content(entry: Entry) -> Iterator[bytes]:
    left = entry.status.st_size
    try:
        with open(entry.path, "rb", buffering=0) as file:
            while left and (piece := file.read(min(left, PIECE))):
                left -= len(piece)
                yield piece
            if left or file.read(1):
                raise StepError(f"{entry.path} changed during the build")
    except OSError as error:
        raise StepError(f"cannot read {entry.path}: {error.strerror}") from None


def pack(members: Iterable[Member]) -> Iterator[bytes]:
    """The stream of these members and their content, in large pieces."""
    pending = bytearray()
    for member, pieces in members:
        pending += member.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
        for piece in pieces:
            pending += piece
            if len(pending) >= PIECE:
                yield bytes(pending)
                pending.clear()
        pending += bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def with_owners(entries: Iterable[Entry], *, links: bool) -> Iterator[Member]:
    """Members that keep their owners, as a copy from an image does, and perhaps their hard links."""
    first_names: dict[tuple[int, int], str] = {}
    for entry in entries:
        member, status = describe(entry), entry.status
        member.uid, member.gid = status.st_uid, status.st_gid
        if links and member.isreg() and status.st_nlink > 1 and entry.name.startswith(CONTENT):
            first = first_names.setdefault((status.st_dev, status.st_ino), entry.name)
            if first != entry.name:
                member.type, member.linkname, member.size = tarfile.LNKTYPE, first, 0
        yield member, content(entry) if member.isreg() else ()
