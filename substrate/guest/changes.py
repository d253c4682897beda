"""A program that writes the changes to the sandbox's root as an OCI layer, less the paths that it is given.

It compares the root with the image, which is mounted beside it. gVisor copies up each file that changes, and
every folder above it, and a copy has a new ctime. So only folders with a change below them are read.
"""

from __future__ import annotations

import os
import re
import stat
import sys
import tarfile
from collections.abc import Iterator
from contextlib import suppress

from .paths import IMAGE

WHITEOUT = ".wh."
_PIECE = 1 << 20
_KINDS = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE, stat.S_IFIFO: tarfile.FIFOTYPE}


def main() -> None:
    with open("/proc/self/mounts", "rb") as file:
        mounts = [
            os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split()[1]))
            for line in file
        ]
    try:
        with open(sys.stdout.fileno(), "wb", _PIECE) as output:
            output.writelines(layer("", IMAGE, {*mounts, *sys.argv[1:]}))
    except OSError as error:
        sys.exit(str(error))


def layer(root: str, image: str, left_out: set[str]) -> Iterator[bytes]:
    """The tar that turns the tree `image` into `root`. Paths in `left_out` start with a slash."""
    first_names: dict[tuple[int, int], str] = {}
    folders = [("", True)]  # With whether the image has a folder there too.
    while folders:
        folder, is_inherited = folders.pop()
        before = set(os.listdir(f"{image}{folder}/")) if is_inherited else set()
        names = set(os.listdir(f"{root}{folder}/"))
        for name in sorted(before | names):
            if (path := f"{folder}/{name}") in left_out:
                continue
            status = os.lstat(root + path) if name in names else None
            old = os.lstat(image + path) if name in before else None
            if status and old and status.st_ctime_ns == old.st_ctime_ns:
                continue
            if name.startswith(WHITEOUT):
                raise OSError(f"{path} cannot be in an image, where a name with {WHITEOUT} marks a deletion")
            if status and (stat.S_ISREG(status.st_mode) or stat.S_IFMT(status.st_mode) in _KINDS):
                yield from _entry(root + path, path[1:], status, first_names)
                if stat.S_ISDIR(status.st_mode):
                    folders.append((path, old is not None and stat.S_ISDIR(old.st_mode)))
            elif old:
                yield _encoded(tarfile.TarInfo(f"{folder}/{WHITEOUT}{name}"[1:]))
    yield bytes(2 * tarfile.BLOCKSIZE)


def _entry(
    path: str, name: str, status: os.stat_result, first: dict[tuple[int, int], str]
) -> Iterator[bytes]:
    info = tarfile.TarInfo(name)
    info.type = _KINDS.get(stat.S_IFMT(status.st_mode), tarfile.REGTYPE)
    info.mode, info.uid, info.gid = stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
    info.mtime = status.st_mtime_ns // 10**9
    if info.issym():
        info.linkname = os.readlink(path)
    elif (
        info.isreg()
        and status.st_nlink > 1
        and first.setdefault((status.st_dev, status.st_ino), name) != name
    ):
        info.type, info.linkname = tarfile.LNKTYPE, first[status.st_dev, status.st_ino]
    elif info.isreg() or info.isdir():
        info.size = status.st_size if info.isreg() else 0
        with suppress(OSError):  # Not every file system has them.
            info.pax_headers = {
                f"SCHILY.xattr.{key}": os.getxattr(path, key).decode(errors="surrogateescape")
                for key in sorted(os.listxattr(path))
            }
    yield _encoded(info)
    if left := info.size:
        with open(path, "rb", buffering=0) as file:
            while left:
                if not (piece := file.read(min(left, _PIECE))):
                    raise OSError(f"{path} shrank while it was being read")
                left -= len(piece)
                yield piece
        yield bytes(-info.size % tarfile.BLOCKSIZE)


def _encoded(info: tarfile.TarInfo) -> bytes:
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
