"""Accepts clients' connections. For each request: authorizes it, wakes its actor and forwards it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from h2.events import RequestReceived

from substrate.errors import ConnectionLost, Error, InvalidArgument
from substrate.net.sockets import HTTP2_PREFACE, SocketStream
from substrate.proxy.http.error_replies import send_error
from substrate.proxy.http.http1 import Http1Caller
from substrate.proxy.http.http2 import MAX_STREAMS, Http2Connection
from substrate.proxy.http.http2_ends import Http2Caller
from substrate.proxy.http.messages import Caller
from substrate.proxy.inbound.forward import forward
from substrate.proxy.inbound.guest_services import GuestServices
from substrate.proxy.inbound.local_origin import LocalOrigin
from substrate.proxy.inbound.pending import PendingConnections
from substrate.proxy.inbound.previews import PreviewHost, Previews
from substrate.proxy.inbound.routing import Target, route_of
from substrate.proxy.interfaces import Authorizer, Connector
from substrate.system.background import Background
from substrate.system.tally import Tally

log = logging.getLogger(__name__)

# For a whole head to arrive. Longer than the 60 s for which load balancers keep idle connections.
IDLE_SECONDS = 75.0
MAX_CONNECTIONS = 16_384
_DISCARD_SECONDS = 5.0
_DRAINING_IDLE_SECONDS = 2.0


class Router:
    def __init__(
        self,
        connector: Connector,
        authorizer: Authorizer,
        previews: Previews | None = None,
        guest_services: GuestServices | None = None,
    ) -> None:
        self._connector = connector
        self._authorizer = authorizer
        self._previews = previews
        self._guest_services = guest_services
        self._clients: dict[SocketStream, asyncio.Future[None]] = {}
        self._idle: dict[SocketStream, None] = {}  # With no admitted request, longest first.
        self._busy: Tally[SocketStream] = Tally()
        self._pending = PendingConnections(1 / 4)
        self._background = Background()
        self._closed = self._is_draining = False
        self._on_drain: set[Callable[[], None]] = set()

    @property
    def connections(self) -> int:
        return len(self._clients)

    async def drain(self) -> None:
        """Close each connection once its requests have ended, and wait until none is left."""
        self._is_draining = True
        for callback in self._on_drain:
            callback()
        while self._clients:
            await asyncio.wait(self._clients.values())

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one connection, as the callback of `asyncio.start_server`."""
        if self._closed or not self._make_room():
            writer.transport.abort()
            return
        client = SocketStream(reader, writer)
        self._clients[client] = asyncio.get_running_loop().create_future()
        self._idle[client] = None
        self._pending.add(client, lambda: client.reset("too many connections have shown no token"))
        try:
            with suppress(ConnectionLost, TimeoutError):
                if await _opens_with_http2(client):
                    await self._serve_http2(client)
                else:
                    await self._serve_http1(client)
        finally:
            client.reset("the connection is over")
            self._idle.pop(client, None)
            self._pending.discard(client)
            self._clients.pop(client).set_result(None)

    async def close(self) -> None:
        """Reset every connection, and wait until their requests have released their actors."""
        self._closed = True
        for client in self._clients:
            client.reset("the router is stopping")
        if self._clients:
            await asyncio.wait(self._clients.values())

    @property
    def _idle_seconds(self) -> float:
        return _DRAINING_IDLE_SECONDS if self._is_draining else IDLE_SECONDS

    @contextmanager
    def _shortened_by_drain(self, idle: asyncio.Timeout) -> Iterator[None]:
        def shorten() -> None:
            if idle.when() is not None and not idle.expired():
                idle.reschedule(asyncio.get_running_loop().time() + self._idle_seconds)

        self._on_drain.add(shorten)
        try:
            yield
        finally:
            self._on_drain.remove(shorten)

    def _make_room(self) -> bool:
        """At the limit, close the longest-idle connection, so that callers with no token cannot fill it."""
        if len(self._idle) + len(self._busy) < MAX_CONNECTIONS:
            return True
        if not (oldest := next(iter(self._idle), None)):
            return False
        del self._idle[oldest]
        oldest.reset("the router has too many connections")
        return True

    @contextmanager
    def _in_use(self, client: SocketStream) -> Iterator[None]:
        self._idle.pop(client, None)
        self._pending.discard(client)
        try:
            with self._busy.counting(client):
                yield
        finally:
            if client not in self._busy and client in self._clients:
                self._idle[client] = None

    async def _route(self, caller: Caller, client: SocketStream) -> None:
        """Route and answer one request. A reply that fails part-way is left unfinished."""
        about = {"operation": "request"}

        async def send(target: Target, origin: LocalOrigin | None) -> None:
            about["actor"] = f"{target.atespace}/{target.name}"
            with self._in_use(client):
                async with self._connector.connect(*target) as connection:
                    await forward(caller, client, connection, origin)

        try:
            if self._previews and (host := PreviewHost.of(caller.request)):
                async with self._previews.admit(host, caller.request, self._authorizer) as (target, origin):
                    await send(target, origin)
                return
            target, token = route_of(caller.request)
            services = self._guest_services
            if services and not token and await services.takes(caller.request, client):
                await services.forward(caller, client)  # The API decides whether it needs a token.
                return
            async with self._authorizer.admit(token, target.atespace):
                if services and await services.takes(caller.request, client):
                    with self._in_use(client):
                        await services.forward(caller, client)
                else:
                    await send(target, None)
        except Exception as error:
            if not isinstance(error, Error):
                log.exception("a request failed in the router", extra=about)
                error = Error("the router failed: see the server's log")
            with suppress(ConnectionLost):
                await send_error(caller, error)

    async def _serve_http1(self, client: SocketStream) -> None:
        caller = Http1Caller(client, lambda: self._is_draining)
        while True:
            try:
                async with asyncio.timeout(self._idle_seconds) as idle:
                    with self._shortened_by_drain(idle):
                        if not await caller.read_request():
                            break
            except TimeoutError:  # A client's pool may not look at an idle connection for a long time.
                await client.close(seconds=_DRAINING_IDLE_SECONDS)
                return
            except InvalidArgument as error:
                await send_error(caller, error)
                break
            with suppress(TimeoutError):
                async with _until_client_leaves(caller, client):
                    await self._route(caller, client)
            if caller.is_http10 and not (caller.replied or caller.upgraded):
                return  # With a reset, since a close is how an HTTP/1.0 body ends.
            if not caller.keep_alive():
                break
        await client.close(peer_is_sending=caller.still_sending and caller.replied)

    async def _serve_http2(self, client: SocketStream) -> None:
        calls: set[asyncio.Task[None]] = set()
        loop = asyncio.get_running_loop()
        idle = asyncio.timeout(self._idle_seconds)
        reading = True

        def begin(head: RequestReceived) -> None:
            stream = Http2Caller(connection, head)
            # A stream that the client resets stops counting for HTTP/2 before its call has finished.
            if len(calls) >= 2 * MAX_STREAMS or idle.expired():
                stream.close()
                return
            call = self._background.start(self._route_stream(stream, client))
            calls.add(call)
            call.add_done_callback(lambda _: finish(call, stream))
            stream.on_failure = lambda: stream.sent_all or call.cancel()
            idle.reschedule(None)

        def finish(call: asyncio.Task[None], stream: Http2Caller) -> None:
            calls.remove(call)
            stream.close()
            if reading and not calls:
                idle.reschedule(loop.time() + (0 if self._is_draining else IDLE_SECONDS))

        connection = Http2Connection(client, begin)
        try:
            with suppress(TimeoutError):
                async with idle:
                    with self._shortened_by_drain(idle):
                        await connection.run()
        finally:
            reading = False
            if calls:
                await asyncio.wait(calls)
        async with asyncio.timeout(_DISCARD_SECONDS):
            await connection.send_goaway()
        await client.close()

    async def _route_stream(self, stream: Http2Caller, client: SocketStream) -> None:
        await self._route(stream, client)
        if stream.sent_all and not stream.received_all:
            # Some clients lose an early reply if the stream is reset while they are still sending.
            with suppress(ConnectionLost, TimeoutError):
                async with asyncio.timeout(_DISCARD_SECONDS):
                    while isinstance(await stream.read_body(), bytes):
                        pass


@asynccontextmanager
async def _until_client_leaves(caller: Http1Caller, client: SocketStream) -> AsyncIterator[None]:
    """End the block with TimeoutError if the client leaves before it has its reply."""

    def left(_: object) -> None:
        # After an upgrade, the end of the client's input is only a half-close.
        gone = client.broken.done() or not caller.upgraded
        if watching and gone and not caller.replied and not scope.expired():
            scope.reschedule(0)

    async with asyncio.timeout(None) as scope:
        watching = True
        client.ended.add_done_callback(left)
        client.broken.add_done_callback(left)
        try:
            yield
        finally:
            watching = False
            client.ended.remove_done_callback(left)
            client.broken.remove_done_callback(left)


async def _opens_with_http2(client: SocketStream) -> bool:
    start = b""
    async with asyncio.timeout(IDLE_SECONDS):
        while len(start) < len(HTTP2_PREFACE) and HTTP2_PREFACE.startswith(start):
            if not (data := await client.read()):
                break
            start += data
    client.unread(start)
    return start.startswith(HTTP2_PREFACE)
