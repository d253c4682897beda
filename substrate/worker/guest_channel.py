"""The worker's end of a guest's channel. It trusts nothing that arrives."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Annotated, cast

import msgspec

from substrate.guest import frames

ANSWER_SECONDS = 20
MAX_UNREAD_BYTES = frames.MAX_STREAMS * frames.WINDOW + (16 << 20)  # More than honest credit allows.
# A guest that sends faster is made to wait, since its worker and the server serve others too.
FRAMES_PER_SECOND = 30_000
DATA_BYTES_PER_FRAME, OTHER_BYTES_PER_FRAME = 32 << 10, 512  # A payload counts as further frames.
FRAMES_PER_OPEN = 10
BURST_SECONDS = 0.5


def cost(kind: int, size: int) -> float:
    """What a frame costs of a guest's rate limit, in seconds."""
    base = FRAMES_PER_OPEN if kind == frames.OPEN else 1
    unit = DATA_BYTES_PER_FRAME if kind == frames.DATA else OTHER_BYTES_PER_FRAME
    return (base + size / unit) / FRAMES_PER_SECOND


class Status(msgspec.Struct):
    """A guest's answer to PROBE or BARRIER."""

    needs_timer_wakes: bool = msgspec.field(name="turns")
    exit: Annotated[int, msgspec.Meta(ge=0, le=255)] | None = None
    killed_for: str = ""  # What KILL said, if it ended the command.
    working: bool = False  # A process that needs timer wakes is in the middle of something.
    timing: bool = False  # It is counting a time-out.
    error: str = ""  # Why the guest could not get ready for a snapshot.


class GuestChannel(asyncio.Protocol):
    def __init__(
        self,
        forward: Callable[[bytes], None],
        log: Callable[[bytes], None],
        ended: Callable[[str], None],
        on_status: Callable[[Status], None] = lambda _: None,
    ) -> None:
        """`on_status` gets each answer to a probe or barrier that no frame of ours has followed."""
        self._forward, self._log, self._ended, self._on_status = forward, log, ended, on_status
        self._latest_question = 0
        self._decoder = frames.Decoder()
        self._numbers = itertools.count(1)
        self._request: tuple[int, asyncio.Future[Status]] | None = None
        self._paid_until = 0.0
        self._reading_wanted, self._throttled = True, False

    def send(self, data: bytes) -> None:
        self._latest_question = 0
        if self._transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            self._ended("the guest stopped reading its channel")
        elif not self._transport.is_closing():
            self._transport.write(data)

    async def ask(self, kind: int, payload: bytes = b"") -> Status:
        """Send PROBE or BARRIER. Raises TimeoutError or ConnectionError."""
        if self._transport.is_closing():
            raise ConnectionError("the sandbox has ended")
        answer: asyncio.Future[Status] = asyncio.get_running_loop().create_future()
        self._request = self._send_question(kind, payload), answer
        async with asyncio.timeout(ANSWER_SECONDS):
            return await answer

    def probe(self) -> None:
        """Ask for a status without waiting, since the sandbox may be frozen before it answers."""
        if not self._latest_question:
            self._send_question(frames.PROBE, b"")

    def set_reading(self, reading: bool) -> None:
        self._reading_wanted = reading
        self._set_throttled(self._throttled)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._request and not self._request[1].done():
            self._request[1].set_exception(ConnectionError("the sandbox has ended"))
        self._ended("")

    def data_received(self, data: bytes) -> None:
        onward, logged, now = [], [], time.monotonic()
        self._paid_until = max(self._paid_until, now - BURST_SECONDS)
        try:
            for kind, number, payload in self._decoder.feed(data):
                self._paid_until += cost(kind, len(payload))
                if kind == frames.LOG:
                    logged.append(payload)
                elif kind == frames.STATUS:
                    self._answer(number, msgspec.json.decode(payload, type=Status))
                else:
                    onward.append(frames.encode(kind, number, payload))
        except (frames.ProtocolError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self._ended(f"the guest broke the channel's protocol: {error}")
            self.close()
        if logged:
            self._log(b"".join(logged))
        if onward:
            self._forward(b"".join(onward))
        if self._paid_until > now and not self._throttled:
            self._set_throttled(True)
            asyncio.get_running_loop().call_later(self._paid_until - now, self._set_throttled, False)

    def _set_throttled(self, throttled: bool) -> None:
        self._throttled = throttled
        if not self._transport.is_closing():
            reading = self._reading_wanted and not throttled
            self._transport.resume_reading() if reading else self._transport.pause_reading()

    def _send_question(self, kind: int, payload: bytes) -> int:
        self.send(frames.encode(kind, number := next(self._numbers), payload))
        self._latest_question = number
        return number

    def _answer(self, number: int, status: Status) -> None:
        if number and number == self._latest_question:
            self._latest_question = 0
            self._on_status(status)
        if self._request and self._request[0] == number and not self._request[1].done():
            self._request[1].set_result(status)
