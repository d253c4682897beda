"""The worker's end of a guest's channel. It trusts nothing that arrives."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from typing import Annotated, cast

import msgspec

from substrate.guest import frames

ANSWER_SECONDS = 20
MAX_UNREAD_BYTES = 64 << 20


class Status(msgspec.Struct):
    turns: bool
    exit: Annotated[int, msgspec.Meta(ge=0, le=255)] | None = None
    error: str = ""  # Why the guest could not get ready for a snapshot.


class GuestChannel(asyncio.Protocol):
    def __init__(
        self, forward: Callable[[bytes], None], log: Callable[[bytes], None], ended: Callable[[str], None]
    ) -> None:
        self._forward, self._log, self._ended = forward, log, ended
        self.sent_bytes = 0
        self._decoder = frames.Decoder()
        self._numbers = itertools.count(1)
        self._question: tuple[int, asyncio.Future[Status]] | None = None

    def send(self, data: bytes) -> None:
        self.sent_bytes += len(data)
        if self._transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self._ended("the guest stopped reading its channel")
        elif not self._transport.is_closing():
            self._transport.write(data)

    async def ask(self, kind: int) -> Status:
        """Send PROBE or BARRIER. Raises TimeoutError or ConnectionError."""
        if self._transport.is_closing():
            raise ConnectionError("the sandbox has ended")
        answer: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        self._question = next(self._numbers), answer
        self.send(frames.encode(kind, self._question[0]))
        async with asyncio.timeout(ANSWER_SECONDS):
            return await answer

    def set_reading(self, reading: bool) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading() if reading else self._transport.pause_reading()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._question and not self._question[1].done():
            self._question[1].set_exception(ConnectionError("the sandbox has ended"))
        self._ended("")

    def data_received(self, data: bytes) -> None:
        onward = []
        try:
            for kind, number, payload in self._decoder.feed(data):
                if kind == frames.LOG:
                    self._log(payload)
                elif kind == frames.STATUS:
                    self._answer(number, msgspec.json.decode(payload, type=Status))
                else:
                    onward.append(frames.encode(kind, number, payload))
        except (frames.ProtocolError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self._ended(f"the guest broke the channel's protocol: {error}")
            self.close()
        if onward:
            self._forward(b"".join(onward))

    def _answer(self, number: int, status: Status) -> None:
        if self._question and self._question[0] == number and not self._question[1].done():
            self._question[1].set_result(status)
