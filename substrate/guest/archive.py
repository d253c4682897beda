"""Folders as tar streams. In the sandbox it is a program: `pack PATH` to stdout, `unpack FOLDER` from stdin.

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
    from tarfile import TarFile, TarInfo

MISSING = 2
BLOCK = 512
STREAM_BUFFER = 1 << 16
_PIECE = 1 << 18
_NAME_FIELD, _NUMBER_LIMIT = 100, 8**11
_SPECIAL = {stat.S_IFIFO: b"6", stat.S_IFCHR: b"3", stat.S_IFBLK: b"4"}

Owner = tuple[int, int]


def pack(path: str, name: str, *, special: bool = True) -> Iterator[bytes]:
    """The archive of `path` as `name`, in chunks. Links stay links. `special` keeps pipes and devices."""
    pending = bytearray()
    for piece in _Packer(special).tree(os.path.realpath(path), name):
        pending += piece
        if len(pending) >= _PIECE:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + bytes(2 * BLOCK)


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
                if not (piece := os.read(file, min(left, _PIECE))):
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
    header = _block(path, stat.S_IMODE(status.st_mode), size, seconds, kind, target)
    if not records:
        return header
    return (
        _block(b"@PaxHeader", 0, len(records), 0, b"x", b"") + records + bytes(-len(records) % BLOCK) + header
    )


def _record(key: bytes, value: bytes) -> bytes:
    rest = b" %s=%s\n" % (key, value)
    digits = len(str(len(rest) + len(str(len(rest)))))  # The length counts its own digits.
    return b"%d%s" % (len(rest) + digits, rest)


def _block(path: bytes, mode: int, size: int, mtime: int, kind: bytes, target: bytes) -> bytes:
    path, target = path[:_NAME_FIELD], target[:_NAME_FIELD]
    numbers = b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (mode, 0, 0, size, mtime)
    magic = b"ustar\x0000"
    checksum = b"%06o\0 " % sum(path + numbers + b" " * 8 + kind + target + magic)
    fields = path.ljust(_NAME_FIELD, b"\0"), numbers, checksum, kind, target.ljust(_NAME_FIELD, b"\0"), magic
    return b"".join(fields).ljust(BLOCK, b"\0")


def write_content(archive: TarFile, member: TarInfo, file: int) -> None:
    """Write the content and time of the plain file that a streamed archive has just come to."""
    from tarfile import ReadError

    # `extractfile` builds a buffered reader, which costs more than a small file's system calls.
    source = archive.extractfile(member) if member.issparse() else archive.fileobj
    left = member.size
    while left > 0:
        if not (source and (piece := memoryview(source.read(min(left, _PIECE))))):
            raise ReadError("unexpected end of data")
        left -= len(piece)
        while piece:
            piece = piece[os.write(file, piece) :]
    if abs(member.mtime) < 2**62:
        os.utime(file, (member.mtime, member.mtime))


def unpack(folder: str) -> None:
    import tarfile

    os.makedirs(folder, exist_ok=True)
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|", bufsize=STREAM_BUFFER) as archive:
        archive.extractall(folder, _write_plain_files(archive, folder), filter=_as_ours)


def _write_plain_files(archive: TarFile, folder: str) -> Iterator[TarInfo]:
    """Write the plain files of folders that `tarfile` has checked and made, and yield the other members."""
    from itertools import groupby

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
            for member in members:
                _write_file(archive, member, opened, umask, owner)
        except OSError as error:
            error.filename = f"{folder}/{member.name}"
            raise
        finally:
            os.close(opened)


def _write_file(archive: TarFile, member: TarInfo, folder: int, umask: int, owner: Owner | None) -> None:
    mode = member.mode & 0o777
    file, old = _open_to_write(folder, member.name.rpartition("/")[2], mode)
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


def _open_to_write(folder: int, name: str, mode: int) -> tuple[int, os.stat_result | None]:
    """Also gives an older file's status. That is written in place, unless it is any kind of link."""
    try:
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), None
    except FileExistsError:
        if not _is_link(old := os.lstat(name, dir_fd=folder)):
            return os.open(name, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW, dir_fd=folder), old
    os.unlink(name, dir_fd=folder)
    return _open_to_write(folder, name, mode)


def _is_link(status: os.stat_result) -> bool:
    """Whether writing to its name would change what another name holds."""
    return stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1)


def _as_ours(member: TarInfo, folder: str) -> TarInfo:
    from tarfile import tar_filter

    parent = tar_filter(member.replace(name=os.path.dirname(member.name.rstrip("/"))), folder)
    earlier = os.path.join(folder, parent.name, os.path.basename(member.name))
    is_own_link = member.islnk() and member.linkname == member.name
    is_link = os.path.lexists(earlier) and _is_link(os.lstat(earlier))
    if is_link and not (member.isdir() or is_own_link):  # It is replaced, wherever it leads.
        os.unlink(earlier)
    elif member.islnk() and not is_own_link and os.path.isfile(earlier):
        os.unlink(earlier)  # Or `tarfile` would look back in the stream for the content.
    checked = tar_filter(member, folder)
    return checked.replace(mode=member.mode & 0o777, uid=os.getuid(), gid=os.getgid(), uname="", gname="")


def main(action: str, path: str) -> None:
    try:
        if action == "pack":
            os.stat(path)
            sys.stdout.buffer.writelines(pack(path, os.path.basename(os.path.abspath(path)) or "."))
        else:
            unpack(path)
    except Exception as error:
        print(error, file=sys.stderr)
        sys.exit(MISSING if isinstance(error, FileNotFoundError) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
