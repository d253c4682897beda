"""HTTP/2 over a `ByteStream`: the connection, its streams and their flow control."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from substrate.errors import ConnectionLost, Error
from substrate.net.sockets import ByteStream
from substrate.proxy.http.messages import MAX_HEAD_BYTES, Headers
from substrate.system.background import Background

MAX_STREAMS = 512
_STREAM_WINDOW = 128 * 1024
_CONNECTION_WINDOW = 4 * 1024 * 1024
_MAX_UNSENT = 256 * 1024
_MAX_UNREAD_HEADS = 16

OnRequest = Callable[[events.RequestReceived], None]


class _GracefulConnection(H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        # h2 refuses every frame after a GOAWAY, but a server that is shutting down gracefully still
        # finishes its calls. The close that follows tells us all that we need.
        return [], []


class Http2Connection:
    """Reads without waiting for any one stream: each is bounded by its own window."""

    def __init__(self, wire: ByteStream, on_request: OnRequest | None = None) -> None:
        """With `on_request` this is the server's side."""
        is_client = on_request is None
        self.h2 = _GracefulConnection(H2Configuration(client_side=is_client, validate_outbound_headers=False))
        self.h2.local_settings = Settings(
            client=is_client,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
                SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
            },
        )
        self.peer = "the actor" if is_client else "the client"
        self.streams: dict[int, Http2Stream] = {}
        self.background = Background()
        self._wire = wire
        self._on_request = on_request
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self.room = asyncio.Event()  # A window opened, or output drained.
        self._unacknowledged = 0
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW)
        self.flush()

    def flush(self) -> None:
        if data := self.h2.data_to_send():
            self._unsent += data
            self._has_unsent.set()

    @property
    def congested(self) -> bool:
        return len(self._unsent) >= _MAX_UNSENT

    async def wait_for_room(self) -> None:
        self.room.clear()
        await self.room.wait()

    async def run(self) -> None:
        """Carry frames until the connection ends, then fail the streams that are left."""
        writing = self.background.start(self._write())
        error: Error = ConnectionLost(f"{self.peer} closed the HTTP/2 connection in the middle of a call")
        try:
            while data := await self._wire.read():
                for event in self.h2.receive_data(data):
                    self._dispatch(event)
                self.flush()
                # A peer that sends pings and reads nothing must not fill our memory with answers.
                while len(self._unsent) > 4 * _MAX_UNSENT and not writing.done():
                    await self.wait_for_room()
        except ProtocolError as violation:
            error = ConnectionLost(f"{self.peer} did not send valid HTTP/2: {str(violation)[:200]}")
        except Error as lost:
            error = lost
        finally:
            writing.cancel()
            for stream in list(self.streams.values()):
                stream.fail(error)

    async def send_goaway(self) -> None:
        """After `run`, send a GOAWAY and whatever is still unsent."""
        self.h2.close_connection()
        self.flush()
        await self._wire.write(bytes(self._unsent))

    async def _write(self) -> None:
        try:
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                data = bytes(self._unsent)
                self._unsent.clear()
                self.room.set()
                await self._wire.write(data)
        except Error:  # The reader meets the same failure, after any reply that came before it.
            self.room.set()

    def _dispatch(self, event: events.Event) -> None:
        if isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self.room.set()
        elif isinstance(event, events.RequestReceived) and self._on_request:
            self._on_request(event)
        else:
            if isinstance(event, events.DataReceived):
                self._unacknowledged += event.flow_controlled_length
            if self._unacknowledged >= _CONNECTION_WINDOW // 2:
                self.h2.increment_flow_control_window(self._unacknowledged)
                self._unacknowledged = 0
            if stream := self.streams.get(getattr(event, "stream_id", 0)):
                stream.receive(event)


class Http2Stream:
    def __init__(self, connection: Http2Connection, stream_id: int) -> None:
        self.on_failure: Callable[[], object] | None = None
        self.sent_all = False
        self.received_all = False
        self._connection = connection
        self._id = stream_id
        self._heads: deque[tuple[Headers, bool]] = deque()
        self._body = bytearray()
        self._trailers: Headers = []
        self._unacknowledged = 0
        self._error: Error | None = None
        self._arrived = asyncio.Event()
        connection.streams[stream_id] = self

    def receive(self, event: events.Event) -> None:
        match event:
            case events.ResponseReceived():
                self._heads.append((event.headers, event.stream_ended is not None))
            case events.InformationalResponseReceived() if len(self._heads) < _MAX_UNREAD_HEADS:
                self._heads.append((event.headers, False))
            case events.DataReceived():
                self._body += event.data
                self._unacknowledged += event.flow_controlled_length
            case events.TrailersReceived():
                self._trailers = event.headers
            case events.StreamEnded():
                self.received_all = True
            case events.StreamReset():
                code = getattr(event.error_code, "name", event.error_code)
                self.fail(ConnectionLost(f"{self._connection.peer} reset the call ({code})"))
        self._arrived.set()

    def fail(self, error: Error) -> None:
        """Writes fail from now on, and reads once they have had what already came."""
        if self._error is None:
            self._error = error
            self._arrived.set()
            self._connection.room.set()
            if self.on_failure:
                self.on_failure()

    def close(self) -> None:
        """Forget the stream. If we had more to send, the peer sees it cut short."""
        del self._connection.streams[self._id]
        if self._error is None and not (self.sent_all and self.received_all):
            with suppress(ProtocolError):
                code = ErrorCodes.NO_ERROR if self.sent_all else ErrorCodes.INTERNAL_ERROR
                self._connection.h2.reset_stream(self._id, code)
            self._connection.flush()

    async def _wait(self) -> None:
        self._check()
        self._arrived.clear()
        await self._arrived.wait()

    def _check(self) -> None:
        if self._error:
            raise self._error

    async def read_body(self) -> bytes | Headers:
        while True:
            if self._unacknowledged >= _STREAM_WINDOW // 4 and not (self.received_all or self._error):
                self._connection.h2.increment_flow_control_window(self._unacknowledged, self._id)
                self._connection.flush()
                self._unacknowledged = 0
            if self._body:
                data = bytes(self._body)
                self._body.clear()
                return data
            if self.received_all:
                return self._trailers
            await self._wait()

    async def write_head(self, headers: Headers, end: bool) -> None:
        while self._connection.congested and not self._error:
            await self._connection.wait_for_room()
        self._check()
        self._connection.h2.send_headers(self._id, headers, end_stream=end)
        self._connection.flush()
        self.sent_all = end

    async def write_body(self, data: bytes) -> None:
        connection, sent = self._connection, 0
        while sent < len(data):
            self._check()
            window = connection.h2.local_flow_control_window(self._id)
            if window <= 0 or connection.congested:
                await connection.wait_for_room()
                continue
            piece = data[sent : sent + min(window, connection.h2.max_outbound_frame_size)]
            connection.h2.send_data(self._id, piece)
            connection.flush()
            sent += len(piece)

    async def end_body(self, trailers: Headers) -> None:
        if self.sent_all:
            return
        if trailers:
            await self.write_head(trailers, end=True)
            return
        self._check()
        self._connection.h2.end_stream(self._id)
        self._connection.flush()
        self.sent_all = True
