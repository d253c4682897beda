"""Reads a tar stream with `tarfile`, for the client and in the sandbox.

`tarfile` takes longer to parse a small file's headers than the system takes to write the file. So a plain
file's headers are read here if they are exactly as `archive.py` writes them.
"""

from __future__ import annotations

import io
import os
import re
import tarfile
from collections.abc import Iterator

from .archive import BLOCK, PIECE, block, pax_block

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BUFFER = 1 << 16
_LONGEST_READ, _FURTHEST_SEEK = 16 << 20, 1 << 62
# A pax header that holds only a time with a fraction, and a plain file's name, mode, size and time.
_EXACT_TIME = re.compile(re.escape(pax_block(30)) + rb"30 mtime=(\d{10}\.\d{9})\n\0{%d}" % (BLOCK - 30))
_FIELDS = re.compile(rb"(.{100})([0-7]{7}).{17}([0-7]{11})\0([0-7]{11})", re.DOTALL)


def open_stream(chunks: Iterator[bytes]) -> tarfile.TarFile:
    """Read `chunks` as a tar archive, from front to back."""
    return tarfile.TarFile(fileobj=_Stream(_Chunks(chunks), BUFFER), tarinfo=_Member)


def write_content(archive: tarfile.TarFile, member: tarfile.TarInfo, file: int) -> None:
    """Write the content and time of the plain file that a streamed archive has just come to."""
    # `extractfile` builds a buffered reader, which costs more than a small file's system calls.
    source = archive.extractfile(member) if member.issparse() else archive.fileobj
    left = member.size
    # This raises if `tarfile` has read on, to look for a link's target.
    archive.fileobj.seek(member.offset_data)
    while left > 0:
        piece = memoryview(source.read(min(left, PIECE)) if source else b"")
        if len(piece) < min(left, PIECE):  # Part of it could end up mixed with an earlier file's content.
            raise tarfile.ReadError("unexpected end of data")
        left -= len(piece)
        while piece:
            piece = piece[os.write(file, piece) :]
    if abs(member.mtime) < 2**62:
        os.utime(file, (member.mtime, member.mtime))


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: Any) -> _Member:
        ahead = archive.fileobj.peek()
        exact_time = _EXACT_TIME.match(ahead)
        start = exact_time.end() if exact_time else 0
        if archive.pax_headers or not (fields := _FIELDS.match(ahead, start)):
            return super().fromtarfile(archive)
        name = fields[1].partition(b"\0")[0]
        mode, size, seconds = int(fields[2], 8), int(fields[3], 8), int(fields[4], 8)
        if not ahead.startswith(block(name, mode, size, seconds, tarfile.REGTYPE, b""), start):
            return super().fromtarfile(archive)
        member = cls(name.decode(archive.encoding, archive.errors))
        member.mode, member.size, member.mtime = mode, size, float(exact_time[1]) if exact_time else seconds
        member.offset = archive.fileobj.tell()
        member.offset_data = member.offset + len(archive.fileobj.read(start + BLOCK))
        archive.offset = member.offset_data + size + -size % BLOCK
        return member


class _Stream(io.BufferedReader):
    """Refuses what only a malformed size makes `tarfile` ask for. Going back could make it loop for ever."""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or not self.tell() <= offset <= _FURTHEST_SEEK:
            raise tarfile.StreamError("an entry lies outside the rest of the stream")
        return super().seek(offset)

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _LONGEST_READ:
            raise tarfile.ReadError("a header has an impossible size")
        return super().read(size)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest, self._position = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while self._position < offset and self._take(offset - self._position):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, most: int) -> memoryview:
        rest = self._rest or memoryview(next(self._chunks, b""))
        taken, self._rest = rest[:most], rest[most:]
        self._position += len(taken)
        return taken
