"""Bounds on an image, and a tar reader that holds hostile input to them."""

import hashlib
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Protocol, cast

from substrate.errors import ImageError

CHUNK_BYTES = 1 << 18
MAX_HEADER_BYTES = 4 << 20
MAX_PATH = 4096


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


@dataclass(frozen=True)
class Limits:
    """The most bytes and files in an image, counting those that a later layer removes."""

    size: int = 32 << 30
    entries: int = 2_000_000

    def check(self, size: int, entries: int = 0) -> None:
        if size > self.size:
            raise ImageError(f"it is larger than the limit of {self.size / (1 << 30):g} GiB")
        if entries > self.entries:
            raise ImageError(f"it has more than the limit of {self.entries:,} files")

    def digest(self, stream: Readable) -> str:
        """The SHA-256 of a stream, which may be far larger than the file that it is decompressed from."""
        digest, size = hashlib.sha256(), 0
        while chunk := stream.read(CHUNK_BYTES):
            digest.update(chunk)
            self.check(size := size + len(chunk))
        return digest.hexdigest()


class TarReader:
    """Reads tar streams, which together must stay within `limits`."""

    def __init__(self, limits: Limits, size: int = 0, entries: int = 0) -> None:
        self._limits = limits
        self.size, self.entries = size, entries  # So far.

    def members(self, stream: Readable) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
        """Each member, with its content if it is a regular file."""
        bounded = _BoundedReader(stream)
        with tarfile.open(fileobj=cast(IO[bytes], bounded), mode="r|", encoding="utf-8") as tar:
            position = 0
            while member := tar.next():
                self._count(member, tar.offset - position)
                position = tar.offset
                bounded.allowance = member.size + MAX_HEADER_BYTES
                yield member, tar.extractfile(member) if member.isreg() else None
                bounded.allowance = min(
                    bounded.allowance, max(tar.offset - tar.fileobj.tell(), 0) + MAX_HEADER_BYTES
                )
                # It would keep every header.
                tar.members.clear()  # type: ignore[attr-defined]
                tar.pax_headers = {}

    def _count(self, member: tarfile.TarInfo, stored_bytes: int) -> None:
        longest = max(len(member.name), len(member.linkname))
        if longest > MAX_PATH or member.size < 0:
            raise ImageError(f"the header of {member.name[:80]!r} has an impossible size or path")
        # Names and extended attributes stay in memory, so long or many ones count for more.
        extended = sum(
            64 + len(key) + len(value) for key, value in member.pax_headers.items() if "xattr" in key
        )
        self.entries += 1 + (longest + extended) // 512
        self.size += max(stored_bytes, member.size)  # A sparse file is larger than what is stored.
        self._limits.check(self.size, self.entries)


class _BoundedReader:
    """Reads at most `allowance` bytes, since tarfile would load a header of any claimed size."""

    def __init__(self, stream: Readable) -> None:
        self._stream = stream
        self.allowance = MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise ImageError("a tar header in it is too large")
        return data
