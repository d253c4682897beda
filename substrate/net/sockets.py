"""The `ByteStream` interface, its implementation on a TCP or TLS socket, and copying between two streams."""

from __future__ import annotations

import asyncio
import ipaddress
import select
import socket
import struct
from collections import deque
from contextlib import suppress
from typing import Protocol

from substrate.errors import ConnectionLost
from substrate.system.background import Background

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_READ_AHEAD = 128 * 1024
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


class SocketStream:
    """A `ByteStream` on a socket. It reads ahead, so `ended` is set even while nobody is reading."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tune(writer.transport)
        loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = loop.create_future()  # The peer will send no more.
        self.broken: asyncio.Future[None] = loop.create_future()  # Nor will it receive.
        self._writer = writer
        self._socket = writer.get_extra_info("socket")
        self._pieces: deque[bytes] = deque()
        self._buffered = 0
        self._arrived = asyncio.Event()
        self._taken = asyncio.Event()
        self._reading = Background().start(self._read_ahead(reader))

    async def _read_ahead(self, reader: asyncio.StreamReader) -> None:
        try:
            while data := await reader.read(_READ_AHEAD):
                self._pieces.append(data)
                self._buffered += len(data)
                self._arrived.set()
                while self._buffered >= _READ_AHEAD:
                    await self._wait_for_room()
        except OSError:
            self.reset("the peer reset the connection")
        finally:
            _resolve(self.ended)
            self._arrived.set()

    async def _wait_for_room(self) -> None:
        self._taken.clear()
        try:
            async with asyncio.timeout(_HANGUP_POLL_SECONDS):
                await self._taken.wait()
        except TimeoutError:
            # The event loop does not watch a socket that it has stopped reading.
            if self._writer.is_closing() or self._peer_hung_up():
                _resolve(self.ended)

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
        while not self.broken.done():
            if self._pieces:
                data = self._pieces.popleft()
                self._buffered -= len(data)
                self._taken.set()
                return data
            if self._reading.done():
                return b""
            self._arrived.clear()
            await self._arrived.wait()
        raise ConnectionLost("the connection was reset")

    def unread(self, data: bytes) -> None:
        self._pieces.appendleft(data)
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
        self._reading.cancel()
        _resolve(self.broken)
        _resolve(self.ended)
        self._arrived.set()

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
