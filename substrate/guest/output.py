"""Buffers a process's output, so that it can be read from any offset."""

from __future__ import annotations

import os
from contextlib import suppress

from . import frames, loop

KEPT_IN_BACKGROUND = 8 << 20
# What a pipe can still hold when its writer ends. Anything later comes from a process that was left behind.
PIPE_CAPACITY = 1 << 20


class Output:
    """Reads a descriptor to its end. A lossless one makes the writer wait for its one reader."""

    def __init__(self, descriptor: int, changed: loop.Signal, *, lossless: bool) -> None:
        self.start = 0
        self.data = bytearray()
        self._descriptor: int | None = None
        self._changed = changed
        self._lossless = self._awaited = lossless
        self._discarding = False
        self.switch_to(descriptor)

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def read(self, offset: int) -> tuple[int, bytes]:
        offset = max(offset, self.start)
        data = bytes(self.data[offset - self.start : offset - self.start + frames.MAX_DATA])
        if self._lossless:
            self._drop(offset + len(data) - self.start)
            self._changed.notify()
        return offset, data

    def keep_from(self, offset: int | None) -> None:
        """Drop what lies before `offset`, and make the writer wait for the reader there. None: no reader."""
        self._awaited = offset is not None
        self._drop((offset or 0) - self.start)
        self._changed.notify()

    def switch_to(self, descriptor: int) -> None:
        """Go on with another descriptor. What is written to the present one from now on is dropped."""
        self.catch_up()
        self._descriptor = descriptor
        os.set_blocking(descriptor, False)
        loop.Task(self._pump(descriptor))

    def catch_up(self) -> None:
        """Take in all that was written so far."""
        limit = self.end + PIPE_CAPACITY
        with suppress(BlockingIOError):
            while self.end < limit and self._take_in():
                pass

    def discard(self) -> None:
        """Keep reading, so that processes left behind get no SIGPIPE, but keep nothing."""
        self._discarding = True
        self._drop(len(self.data))
        self._changed.notify()

    async def _pump(self, descriptor: int) -> None:
        more = True
        while more:
            await self._changed.until(lambda: not self._awaited or len(self.data) < frames.WINDOW)
            await loop.readable(descriptor)
            with suppress(BlockingIOError):
                current = descriptor == self._descriptor
                more = self._take_in() if current else bool(os.read(descriptor, frames.MAX_DATA))
        if descriptor == self._descriptor:
            self._descriptor = None
        os.close(descriptor)

    def _take_in(self) -> bool:
        if self._descriptor is None:
            return False
        try:
            data = os.read(self._descriptor, frames.MAX_DATA)
        except BlockingIOError:
            raise
        except OSError:
            return False  # How a terminal says that nobody has it open.
        self.data += data
        if self._discarding:
            self._drop(len(self.data))
        elif not self._awaited:
            self._drop(len(self.data) - KEPT_IN_BACKGROUND)
        self._changed.notify()
        return bool(data)

    def _drop(self, count: int) -> None:
        if count > 0:
            del self.data[:count]
            self.start += count
