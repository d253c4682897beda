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


async def write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            await loop.writable(descriptor)
