"""An actor's log: a few files, each named by the offset of its first byte. The oldest are dropped."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

SEGMENT_BYTES = 4 << 20
MAX_SEGMENTS = 5
PIECE_BYTES = 1 << 20


def locate(sizes: Mapping[str, int], offset: int) -> tuple[str, int] | None:
    """The segment that holds the first kept byte at or after `offset`, and that byte's place in it."""
    for name in sorted(sizes, key=int):
        if offset < int(name) + sizes[name]:
            return name, max(0, offset - int(name))
    return None


def start_of_tail(log: bytes | bytearray, lines: int) -> int:
    """Where the last `lines` lines begin. A last line with no line feed counts."""
    start = len(log)
    while lines and start:
        start, lines = log.rfind(b"\n", 0, start - 1) + 1, lines - 1
    return start


class LogFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes = {path.name: path.stat().st_size for path in folder.iterdir()}

    def append(self, data: bytes) -> None:
        name = max(self._sizes, key=int, default="0")
        if self._sizes.get(name, 0) >= SEGMENT_BYTES:
            name = str(int(name) + self._sizes[name])
            if len(self._sizes) >= MAX_SEGMENTS:
                oldest = min(self._sizes, key=int)
                (self._folder / oldest).unlink()
                del self._sizes[oldest]
        with (self._folder / name).open("ab") as file:
            file.write(data)
            self._sizes[name] = file.tell()

    def read(self, offset: int) -> tuple[int, bytes]:
        if not (found := locate(self._sizes, offset)):
            return offset, b""
        name, position = found
        with (self._folder / name).open("rb") as file:
            file.seek(position)
            return int(name) + position, file.read(PIECE_BYTES)
