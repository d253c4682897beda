"""Writes folders as tar streams. In the sandbox it is a program: `pack PATH`, or `unpack FOLDER` from stdin.

The client packs with it too. A plain file costs four system calls, where `tarfile` makes tens, and each is
slow in a sandbox.
"""

from __future__ import annotations

import os
import stat
import sys

TYPE_CHECKING = False  # Importing `typing` or `tarfile` takes longer than packing a small folder.
if TYPE_CHECKING:
    from collections.abc import Iterator

MISSING = 2
BLOCK = 512
PIECE = 1 << 18
_NAME_FIELD, _NUMBER_LIMIT = 100, 8**11
_SPECIAL = {stat.S_IFIFO: b"6", stat.S_IFCHR: b"3", stat.S_IFBLK: b"4"}


def pack(path: str, name: str, *, special: bool = True) -> Iterator[bytes]:
    """The archive of `path` as `name`, in chunks. Links stay links. `special` keeps pipes and devices."""
    pending, size = [], 0
    for piece in _Packer(special).tree(os.path.realpath(path), name):
        pending.append(piece)
        if (size := size + len(piece)) >= PIECE:
            yield b"".join(pending)
            pending, size = [], 0
    yield b"".join([*pending, bytes(2 * BLOCK)])


class _Packer:
    def __init__(self, special: bool) -> None:
        self._special = _SPECIAL if special else {}
        self._first_names: dict[tuple[int, int], str] = {}  # Of files that have several.

    def tree(self, top: str, top_name: str) -> Iterator[bytes]:
        """With no `top_name`, only what is in the folder."""
        if not os.path.isdir(top):
            yield from self._entry(None, top, top_name, os.path.isfile(top))
            return
        folders = [(top, top_name)]
        while folders:
            path, name = folders.pop()
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if name:
                    yield _header(name, b"5", os.fstat(folder))
                prefix = f"{name}/" if name else ""
                for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
                    if entry.is_dir(follow_symlinks=False):
                        folders.append((os.path.join(path, entry.name), prefix + entry.name))
                    else:
                        is_file = entry.is_file(follow_symlinks=False)
                        yield from self._entry(folder, entry.name, prefix + entry.name, is_file)
            except OSError as error:
                if isinstance(error.filename, str):
                    error.filename = os.path.join(path, error.filename)
                raise
            finally:
                os.close(folder)

    def _entry(self, folder: int | None, path: str, name: str, is_file: bool) -> Iterator[bytes]:
        if not is_file:
            status = os.lstat(path, dir_fd=folder)
            if stat.S_ISLNK(status.st_mode):
                yield _header(name, b"2", status, link=os.readlink(path, dir_fd=folder))
            elif kind := self._special.get(stat.S_IFMT(status.st_mode)):
                yield _header(name, kind, status)
            return
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            status = os.fstat(file)
            identity, left = (status.st_dev, status.st_ino), status.st_size
            if status.st_nlink > 1 and self._first_names.setdefault(identity, name) != name:
                yield _header(name, b"1", status, link=self._first_names[identity])
                return
            yield _header(name, b"0", status, size=left)
            while left:
                if not (piece := os.read(file, min(left, PIECE))):
                    raise OSError(f"{name} shrank while it was being read")
                left -= len(piece)
                yield piece
            yield bytes(-status.st_size % BLOCK)
        finally:
            os.close(file)


def _header(name: str, kind: bytes, status: os.stat_result, *, size: int = 0, link: str = "") -> bytes:
    """A ustar header, after a pax one for whatever its fields cannot hold."""
    path, target = os.fsencode(name), os.fsencode(link)
    seconds, fraction = divmod(status.st_mtime_ns, 10**9)
    records = b""
    if len(path) > _NAME_FIELD:
        records += _record(b"path", path)
    if len(target) > _NAME_FIELD:
        records += _record(b"linkpath", target)
    if size >= _NUMBER_LIMIT:
        records, size = records + _record(b"size", b"%d" % size), 0
    if fraction or not 0 <= seconds < _NUMBER_LIMIT:
        records, seconds = records + _record(b"mtime", b"%.9f" % status.st_mtime), seconds % _NUMBER_LIMIT
    header = block(path, stat.S_IMODE(status.st_mode), size, seconds, kind, target)
    return pax_block(len(records)) + records + bytes(-len(records) % BLOCK) + header if records else header


def pax_block(size: int) -> bytes:
    return block(b"@PaxHeader", 0, size, 0, b"x", b"")


def _record(key: bytes, value: bytes) -> bytes:
    rest = b" %s=%s\n" % (key, value)
    digits = len(str(len(rest) + len(str(len(rest)))))  # The length counts its own digits.
    return b"%d%s" % (len(rest) + digits, rest)


def block(path: bytes, mode: int, size: int, mtime: int, kind: bytes, target: bytes) -> bytes:
    path, target = path[:_NAME_FIELD], target[:_NAME_FIELD]
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (mode, 0, 0, size, mtime)
    magic = b"ustar\x0000"
    checksum = b"%06o\0 " % sum(path + numbers + b" " * 8 + kind + target + magic)
    fields = path.ljust(_NAME_FIELD, b"\0"), numbers, checksum, kind, target.ljust(_NAME_FIELD, b"\0"), magic
    return b"".join(fields).ljust(BLOCK, b"\0")


def main(action: str, path: str) -> None:
    try:
        if action == "pack":
            os.stat(path)
            sys.stdout.buffer.writelines(pack(path, os.path.basename(os.path.abspath(path)) or "."))
        else:
            from importlib import import_module

            sys.path.append(os.path.dirname(os.path.dirname(__file__)))  # A program has no package.
            import_module("guest.unpack").unpack(path)
    except Exception as error:
        print(error, file=sys.stderr)
        sys.exit(MISSING if isinstance(error, FileNotFoundError) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
