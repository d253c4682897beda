"""Reading and writing non-blocking descriptors from coroutines."""

from __future__ import annotations

import os

from . import frames, loop


async def read(descriptor: int) -> bytes:
    while True:
        # Waiting first gives every other task a turn, however fast the writer is.
        await loop.readable(descriptor)
        try:
            return os.read(descriptor, frames.MAX_DATA)
        except BlockingIOError:
            continue


def offer(descriptor: int, data: bytes | memoryview) -> int:
    """Write what fits at once, and return its size. An error is left for `write` to meet."""
    try:
        return os.write(descriptor, data)
    except OSError:
        return 0


async def write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            await loop.writable(descriptor)
