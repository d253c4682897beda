"""A buffer that a reader of messages fills again and again, so that a large transfer allocates nothing."""

from __future__ import annotations

SMALLEST, LARGEST = 64 << 10, 2 << 20


class ReceiveBuffer:
    """It grows while reads fill it, and beyond `LARGEST` only for one message that does not fit."""

    def __init__(self) -> None:
        self._memory = memoryview(bytearray(SMALLEST))
        self._start = self._end = 0

    @property
    def unparsed(self) -> memoryview:
        """What has arrived and is not consumed. The next call of `room` may overwrite it."""
        return self._memory[self._start : self._end]

    @property
    def has_grown(self) -> bool:
        return len(self._memory) > SMALLEST

    def room(self) -> memoryview:
        """Where to read to. Never empty."""
        size, held = len(self._memory), self._end - self._start
        if held == size or (self._end == size and size < LARGEST):
            self._move_to(memoryview(bytearray(2 * size)))
        elif self._start:
            self._move_to(self._memory)
        return self._memory[self._end :]

    def add(self, count: int) -> None:
        self._end += count

    def consume(self, count: int) -> None:
        self._start += count

    def shrink(self) -> None:
        if self.has_grown and self._end - self._start < SMALLEST:
            self._move_to(memoryview(bytearray(SMALLEST)))

    def _move_to(self, memory: memoryview) -> None:
        held = self._end - self._start
        memory[:held] = self.unparsed
        self._memory, self._start, self._end = memory, 0, held
