"""The `ByteStream` interface, its implementation on a TCP or TLS socket, and copying between two streams."""

from __future__ import annotations

import asyncio
import ipaddress
import select
import socket
import struct
from contextlib import suppress
from typing import Protocol, cast

from substrate.errors import ConnectionLost

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_READ_AHEAD = 128 * 1024
_LARGE_READ = 384 * 1024  # For a reader that is waiting. The last read from the socket may go beyond it.
_HANGUP_POLL_SECONDS = 1.0
_LINGER_SECONDS = 30.0
_KEEPALIVE = ((socket.TCP_KEEPIDLE, 60), (socket.TCP_KEEPINTVL, 15), (socket.TCP_KEEPCNT, 4))


class ByteStream(Protocol):
    """A two-way stream of bytes. After either side resets it, `read` and `write` raise `ConnectionLost`."""

    async def read(self) -> bytes:
        """The next bytes, or none once the other side has finished writing."""

    async def write(self, data: bytes) -> None:
        """Send `data`, waiting while the other side has no room."""

    def write_eof(self) -> None: ...

    def reset(self, reason: str) -> None: ...


def tune(transport: asyncio.BaseTransport) -> None:
    """Set TCP_NODELAY, and keepalives: nothing else ends a quiet connection whose peer has vanished."""
    sock = transport.get_extra_info("socket")
    if sock is None or sock.family == socket.AF_UNIX:
        return
    with suppress(OSError):  # Already closed, which the first read reports.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE:
            sock.setsockopt(socket.IPPROTO_TCP, option, value)


class SocketStream(asyncio.Protocol):
    """A `ByteStream` on a socket. It reads ahead, so `ended` is set even while nobody is reading.

    It takes over from `reader`, which would copy each byte three times, and need a task to read ahead.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer, self._transport = writer, cast(asyncio.Transport, writer.transport)
        tune(self._transport)
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()  # The peer will send no more.
        self.broken: asyncio.Future[None] = self._loop.create_future()  # Nor will it receive.
        self._socket = writer.get_extra_info("socket")
        self._pieces: list[bytes] = []
        self._buffered = 0
        self._arrived = asyncio.Event()
        self._is_awaited = self._is_paused = self._is_complete = False
        self._hangup_check: asyncio.TimerHandle | None = None
        self._reads = 0
        if not self._transport.is_closing():
            self._writers_protocol = self._transport.get_protocol()
            self._transport.set_protocol(self)
            self._transport.resume_reading()
            if not self._transport.can_write_eof():
                # When its socket ends, TLS drops what it has not decrypted. So it must pause when we do.
                self._transport.set_read_buffer_limits(high=1, low=0)  # type: ignore[attr-defined]
        # asyncio has no public way to ask what a reader holds without waiting.
        if early := bytes(reader._buffer):  # type: ignore[attr-defined]
            self.data_received(early)
        if reader._eof:  # type: ignore[attr-defined]
            self._complete()
        elif self._transport.is_closing():
            self.reset("the peer reset the connection")

    def data_received(self, data: bytes) -> None:
        self._pieces.append(data)
        self._buffered += len(data)
        self._arrived.set()
        if self._buffered >= (_LARGE_READ if self._is_awaited else _READ_AHEAD):
            self._set_paused(True)

    def eof_received(self) -> bool | None:
        self._complete()
        return cast(asyncio.Protocol, self._writers_protocol).eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._writers_protocol.connection_lost(exc)
        if exc and not self._is_complete:
            self.reset("the peer reset the connection")
        self._complete()

    def pause_writing(self) -> None:
        self._writers_protocol.pause_writing()

    def resume_writing(self) -> None:
        self._writers_protocol.resume_writing()

    def _complete(self) -> None:
        self._is_complete = True
        _resolve(self.ended)
        self._arrived.set()

    def _set_paused(self, paused: bool) -> None:
        if paused != self._is_paused and not self._is_complete:
            self._is_paused = paused
            self._transport.pause_reading() if paused else self._transport.resume_reading()
            if paused and not self._hangup_check:
                self._check_hangup_later()

    def _check_hangup_later(self) -> None:
        self._hangup_check = self._loop.call_later(_HANGUP_POLL_SECONDS, self._check_hangup, self._reads)

    def _check_hangup(self, reads_before: int) -> None:
        """The event loop does not watch a socket that it has stopped reading."""
        self._hangup_check = None
        if self._is_paused and not self.ended.done():
            if self._reads == reads_before and (self._writer.is_closing() or self._peer_hung_up()):
                _resolve(self.ended)
            else:
                self._check_hangup_later()

    @property
    def is_local(self) -> bool:
        """Whether the peer connected over loopback."""
        peer = self._writer.get_extra_info("peername")
        return isinstance(peer, tuple) and ipaddress.ip_address(peer[0]).is_loopback

    def _peer_hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self._socket.fileno(), select.POLLRDHUP)
        return bool(poller.poll(0))

    async def read(self) -> bytes:
        while not self._pieces and not self._is_complete:
            self._arrived.clear()
            self._is_awaited = True
            try:
                await self._arrived.wait()
            finally:
                self._is_awaited = False
        if self.broken.done():
            raise ConnectionLost("the connection was reset")
        data, self._pieces, self._buffered = b"".join(self._pieces), [], 0
        self._reads += 1
        self._set_paused(False)
        return data

    def unread(self, data: bytes) -> None:
        if data:
            self._pieces.insert(0, data)
            self._buffered += len(data)

    async def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionLost("the connection is closed")
        try:
            self._writer.write(data)
            await self._writer.drain()
        except OSError as error:
            raise ConnectionLost("the connection was reset") from error

    def write_eof(self) -> None:
        if self._writer.is_closing():
            return
        if self._writer.can_write_eof():
            with suppress(OSError):
                self._writer.write_eof()
        else:  # asyncio's TLS has no half-close.
            self._writer.close()

    def reset(self, reason: str) -> None:
        if self.broken.done():
            return
        if self._socket is not None and not self._writer.is_closing():
            with suppress(OSError):  # Without this the peer would see an ordinary end.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._writer.transport.abort()
        _resolve(self.broken)
        self._complete()

    async def close(self, *, peer_is_sending: bool = False, seconds: float | None = None) -> None:
        """Close gracefully. Unread input is drained first, or a reset could overtake what was written."""
        try:
            with suppress(OSError):
                async with asyncio.timeout(seconds or _LINGER_SECONDS):
                    if self._writer.can_write_eof() or not peer_is_sending:
                        self.write_eof()
                    while await self.read():
                        pass
                    self._writer.close()
                    await self._writer.wait_closed()
        finally:
            if not self._writer.is_closing() and self._writer.transport.get_write_buffer_size() == 0:
                self._writer.close()
            self.reset("closed")


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def splice(left: ByteStream, right: ByteStream) -> None:
    """Copy both ways until both have ended. A failure resets both, so that neither looks finished."""

    async def copy(source: ByteStream, sink: ByteStream) -> None:
        while data := await source.read():
            await sink.write(data)
        sink.write_eof()

    copies = [asyncio.create_task(copy(left, right)), asyncio.create_task(copy(right, left))]
    try:
        await asyncio.gather(*copies)
    except BaseException:
        for task in copies:
            task.cancel()
        left.reset("the other side of the connection was lost")
        right.reset("the other side of the connection was lost")
        raise
