"""Content-defined chunking, so that an insertion in a file changes only the chunks around it."""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_SMALLEST = 16 << 10
_LARGEST = 128 << 10
_STRIDE = 16 << 10
_READ = 1 << 20
_WINDOW = 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_RARE = np.uint64(2**64 - 2**64 // (24 << 10))
_ZEROS = bytes(_LARGEST)


class Content(NamedTuple):
    """Where a file's bytes can be read: in the file itself, or in a stretch of another that holds a copy."""

    descriptor: int
    offset: int
    size: int
    data_bytes: int  # about how much of it is not holes

    def extents(self) -> Iterator[tuple[int, int]]:
        """The offsets at which each stretch of data starts and ends. The last may be empty."""
        position, end = self.offset, self.offset + self.size
        while position < end:
            start, position = _next_data(self.descriptor, position, end)
            yield start, position


def split(content: Content) -> Iterator[bytes | int]:
    """A file's chunks in order. A number stands for that many zeros."""
    position = content.offset
    for start, end in content.extents():
        if start > position:
            yield start - position
        pending = b""
        while start < end:
            block = os.pread(content.descriptor, min(_READ, end - start), start)
            if not block:
                raise OSError("a file shrank while it was being saved")
            start += len(block)
            pending += block
            offset = 0
            while len(pending) - offset >= (_LARGEST if start < end else 1):
                cut = _next_cut(pending, offset)
                chunk = pending[offset:cut]
                yield len(chunk) if _ZEROS.startswith(chunk) else chunk
                offset = cut
            pending = pending[offset:]
        position = end


def _next_data(descriptor: int, position: int, size: int) -> tuple[int, int]:
    try:
        start = os.lseek(descriptor, position, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return size, size
    return min(start, size), min(os.lseek(descriptor, start, os.SEEK_HOLE), size)


def _next_cut(data: bytes, offset: int) -> int:
    limit = min(len(data), offset + _LARGEST)
    for start in range(offset + _SMALLEST, limit, _STRIDE):
        count = min(_STRIDE, limit - start)
        windows = np.ndarray((count,), "<u8", data, start - _WINDOW, (1,))
        marks = windows * _MIXER >= _RARE
        first = int(marks.argmax())
        if marks[first]:
            return start + first
    return limit
