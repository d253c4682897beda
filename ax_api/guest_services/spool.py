"""A process's state and latest output, which any number of calls can read by offset. No I/O."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator

from ax_api.proto import guest_pb2 as guest
from substrate.errors import Error, InvalidArgument

KEPT_BYTES = 1 << 20  # Of each stream. With more than this unread, the process waits, as on a pipe.
PIECE_BYTES = 256 << 10
STREAMS = ("stdout", "stderr")


class Spool:
    def __init__(self, process: guest.Process) -> None:
        self.process = process
        self._error: Error | None = None
        self._kept = {name: bytearray() for name in STREAMS}
        self._start = dict.fromkeys(STREAMS, 0)  # The offset of what is kept.
        self._sent = dict.fromkeys(STREAMS, 0)  # How far any reader has come.
        self._changed = asyncio.Event()

    @property
    def is_over(self) -> bool:
        return self._error is not None or self.process.state == guest.PROCESS_STATE_EXITED

    def state(self) -> guest.Process:
        """Raises if the process was lost before it ended."""
        if self._error:
            raise type(self._error)(str(self._error))
        return self.process

    async def add(self, stream: str, data: bytes) -> None:
        while self._end(stream) - self._sent[stream] > KEPT_BYTES:
            await self._changed.wait()
        kept = self._kept[stream]
        kept += data
        dropped = max(0, min(len(kept) - KEPT_BYTES, self._sent[stream] - self._start[stream]))
        del kept[:dropped]
        self._start[stream] += dropped
        self._notify()

    def finish(self, exit_code: int) -> None:
        self.process.state, self.process.exit_code = guest.PROCESS_STATE_EXITED, exit_code
        self.process.finished_at.GetCurrentTime()
        self._notify()

    def fail(self, error: Error) -> None:
        self._error = error
        self._notify()

    async def read(self, stdout: int, stderr: int, *, follow: bool) -> AsyncIterator[guest.ProcessOutput]:
        offsets = {"stdout": stdout, "stderr": stderr}
        while True:
            changed, was_over = self._changed, self.is_over
            for stream, end in [(name, self._end(name)) for name in STREAMS]:
                while data := self._take(stream, offsets[stream], end):
                    offsets[stream] += len(data)
                    yield (
                        guest.ProcessOutput(stdout=data)
                        if stream == "stdout"
                        else guest.ProcessOutput(stderr=data)
                    )
            if was_over:
                yield guest.ProcessOutput(exit=self.state())
            if was_over or not follow:
                return
            await changed.wait()

    def _take(self, stream: str, offset: int, end: int) -> bytes:
        start = self._start[stream]
        if offset < start:
            raise InvalidArgument(f"{stream} is kept from offset {start}, not {offset}")
        if (reached := min(offset + PIECE_BYTES, end)) > self._sent[stream]:
            self._sent[stream] = reached
            self._notify()
        return bytes(self._kept[stream][offset - start : max(reached - start, 0)])

    def _end(self, stream: str) -> int:
        return self._start[stream] + len(self._kept[stream])

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
