"""Length-prefixed messages over TCP, after a handshake that proves each side has the cluster's key."""

from __future__ import annotations

import asyncio
import hmac
import logging
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

import msgspec

from substrate.guest.frames import ATTACH
from substrate.guest.receive_buffer import ReceiveBuffer
from substrate.net.tls import link_tls
from substrate.protocol.messages import VERSION, Frames, Message, Reply

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 5
UNACKNOWLEDGED_SECONDS = 20  # TCP alone would keep calls hanging on a cut link for a quarter of an hour.
SHRINK_SECONDS = 2  # So that an idle link keeps no large buffer.
NONCE_BYTES = PROOF_BYTES = 32
MAX_MESSAGE_BYTES = 32 << 20
MAX_JOINED_BYTES = 4 << 10
LENGTH = struct.Struct("!I")


class Link(asyncio.BufferedProtocol):
    """One end of a link between two processes. Each pass of the event loop sends with one write."""

    def __init__(
        self,
        key: bytes,
        decoder: msgspec.msgpack.Decoder[Any],
        on_message: Callable[[Any], None],
        *,
        dialled: bool,
        on_pressure: Callable[[bool], None] = lambda _: None,  # Gets whether the write buffer is full.
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.trusted: asyncio.Future[bool] = self._loop.create_future()
        self.closed = asyncio.Event()
        self._on_pressure = on_pressure
        self._key, self._decoder, self._on_message, self._dialled = key, decoder, on_message, dialled
        self._nonce = os.urandom(NONCE_BYTES)
        self._peer_nonce = b""
        self._incoming = ReceiveBuffer()
        self._shrinking: asyncio.TimerHandle | None = None
        self._outgoing: list[bytes] = []
        self._last: Message | None = None  # Of those in `_outgoing`.
        self._is_connected = self._must_close = False

    def send(self, message: Message) -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        elif joined := _joined(self._last, message):
            message = joined
            del self._outgoing[-2:]
        self._last, body = message, msgspec.msgpack.encode(message)
        self._outgoing += LENGTH.pack(len(body)), body

    def close(self) -> None:
        self._must_close = True
        if self._is_connected:
            self._transport.abort()

    async def dial(self, address: str) -> None:
        """Connect to HOST:PORT and complete the handshake. Raises OSError."""
        host, _, port = address.rpartition(":")
        tls = link_tls(self._key, host, dialled=True)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            await self._loop.create_connection(lambda: self, host, int(port), ssl=tls)
        if not await asyncio.shield(self.trusted):
            raise ConnectionError("it did not show the cluster's key")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._is_connected = cast(asyncio.Transport, transport), True
        if self._must_close:
            self._transport.abort()
            return
        self._transport.set_write_buffer_limits(high=8 << 20)
        if (sock := transport.get_extra_info("socket")).family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNACKNOWLEDGED_SECONDS * 1000)
        self._transport.write(self._nonce)
        deadline = self._loop.call_later(HANDSHAKE_SECONDS, self.close)
        self.trusted.add_done_callback(lambda _: deadline.cancel())

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.trusted.done():
            self.trusted.set_result(False)
        self.closed.set()

    def pause_writing(self) -> None:
        self._on_pressure(True)

    def resume_writing(self) -> None:
        self._on_pressure(False)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._incoming.room()

    def buffer_updated(self, nbytes: int) -> None:
        self._incoming.add(nbytes)
        if not self.trusted.done() and not self._handshake():
            return
        incoming, start = self._incoming.unparsed, 0
        while len(incoming) - start >= LENGTH.size and not self._transport.is_closing():
            (length,) = LENGTH.unpack_from(incoming, start)
            end = start + LENGTH.size + length
            if length > MAX_MESSAGE_BYTES:
                log.error("closing a link that sent a message of %d bytes", length)
                self.close()
            if end > len(incoming):
                break
            message = self._decoder.decode(incoming[start + LENGTH.size : end])
            if type(message) is Reply:  # Its result is a view of the buffer, and is decoded only later.
                message.result = message.result.copy()
            self._on_message(message)
            start = end
        self._incoming.consume(start)
        if self._incoming.has_grown and not self._shrinking:
            self._shrinking = self._loop.call_later(SHRINK_SECONDS, self._shrink)

    def _shrink(self) -> None:
        self._shrinking = None
        self._incoming.shrink()

    def _handshake(self) -> bool:
        incoming = self._incoming.unparsed
        if not self._peer_nonce and len(incoming) >= NONCE_BYTES:
            self._peer_nonce = bytes(incoming[:NONCE_BYTES])
            self._transport.write(self._proof(self._dialled, self._peer_nonce + self._nonce))
        if len(incoming) < NONCE_BYTES + PROOF_BYTES:
            return False
        expected = self._proof(not self._dialled, self._nonce + self._peer_nonce)
        trusted = hmac.compare_digest(expected, incoming[NONCE_BYTES : NONCE_BYTES + PROOF_BYTES])
        self._incoming.consume(NONCE_BYTES + PROOF_BYTES)
        self.trusted.set_result(trusted)
        if not trusted:
            log.warning("refused a link from a process with another key or release")
            self.close()
        return trusted

    def _proof(self, dialled: bool, nonces: bytes) -> bytes:
        return hmac.digest(self._key, b"link %d %d " % (VERSION, dialled) + nonces, "sha256")

    def _flush(self) -> None:
        outgoing, self._outgoing, self._last = self._outgoing, [], None
        if not self._transport.is_closing():
            self._transport.writelines(outgoing)


def _joined(first: Message | None, second: Message) -> Frames | None:
    """One message for two, if they are small frames of one activation: each message wakes its guest."""
    if (
        isinstance(first, Frames)
        and isinstance(second, Frames)
        and len(first.data) + len(second.data) <= MAX_JOINED_BYTES
        and (first.activation_id, first.streams) == (second.activation_id, second.streams)
        and not second.data.startswith(bytes([ATTACH]))  # A worker looks for that only at the start.
    ):
        return Frames(first.activation_id, first.data + second.data, first.streams)
    return None
