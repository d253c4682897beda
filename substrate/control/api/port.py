"""The API port: gRPC is relayed to grpcio, which cannot share its port, and `/healthz` is answered here."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import cast

import h11

from substrate.net.sockets import HTTP2_PREFACE, SocketStream, splice, tune
from substrate.proxy.inbound.pending import PendingConnections, listen
from substrate.system.background import Background

Address = tuple[str, int, ssl.SSLContext | None]
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]

OPENING_SECONDS = 10.0  # For a client to say what it wants, and for the next hop to accept.
MAX_CONNECTIONS = 16_384  # Of clients that have shown a token.
_MAX_HEAD_BYTES = 16 * 1024
_CLOSE = ("connection", "close")


class ApiPort:
    def __init__(self, grpc_socket: Path, healthy: Callable[[], bool]) -> None:
        self._grpc_socket = grpc_socket
        self._healthy = healthy
        self._leader: Address | None = None
        self._stops: list[Callable[[], object]] = []
        self._clients: set[_Client] = set()
        self._pending = PendingConnections(1 / 16)  # A relayed connection takes three file descriptors.
        self._by_grpc_peer: dict[str, _Client] = {}
        self._background = Background()

    def forward_to(self, address: Address | None) -> None:
        """Set the leader to relay to, if any. A change drops gRPC connections, which then reconnect."""
        moved = (address and address[:2]) != (self._leader and self._leader[:2])
        self._leader = address
        for client in list(self._clients):
            if moved and client.dialing:
                client.abort()

    async def listen(
        self, sock: socket.socket, tls: ssl.SSLContext | None, handshakes: PendingConnections
    ) -> None:
        """Serve on a bound socket, which is ours from now on."""
        self._stops.append(await listen(sock, lambda: _Client(self), tls, handshakes))

    def authenticated(self, grpc_peer: str) -> None:
        """Mark the connection of this `context.peer()` as authenticated, so that it is kept open."""
        if client := self._by_grpc_peer.pop(grpc_peer, None):
            self._pending.discard(client)

    async def let_finish(self, seconds: float) -> None:
        """Wait for the connections that gRPC has closed to deliver their last bytes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any(client.grpc_peer for client in self._clients):
                    await asyncio.sleep(0.01)

    async def close(self) -> None:
        for stop in self._stops:
            stop()
        for client in list(self._clients):
            client.abort()
        await asyncio.sleep(0)  # Transports close their sockets in the loop's next iteration.

    async def _dial(self, client: _Client, end: _End) -> None:
        if len(self._clients) - len(self._pending) >= MAX_CONNECTIONS:
            raise ConnectionRefusedError("there are too many connections")
        loop = asyncio.get_running_loop()
        if self._leader:
            host, port, context = self._leader
            await loop.create_connection(lambda: end, host, port, ssl=context)
            self._pending.discard(client)  # The leader checks the token, and bounds those without one.
            return
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            sock.bind("")  # Linux gives it a name of its own, which gRPC reports as each call's peer.
            client.grpc_peer = f"unix-abstract:{sock.getsockname()[1:].decode()}"
            self._by_grpc_peer[client.grpc_peer] = client
            await loop.sock_connect(sock, str(self._grpc_socket))
        except BaseException:
            sock.close()
            raise
        await loop.create_unix_connection(lambda: end, sock=sock)

    def _answer(self, request: h11.Request) -> tuple[HTTPStatus, bytes]:
        if request.method not in (b"GET", b"HEAD") or request.target.partition(b"?")[0] != b"/healthz":
            return HTTPStatus.NOT_FOUND, b"not found: this port serves gRPC and GET /healthz\n"
        if not self._healthy():
            return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n"
        return HTTPStatus.OK, b"ok\n"


class _End(asyncio.Protocol):
    """Half of a relay. HTTP/2 has no use for a half-close, so either end closes both."""

    transport: asyncio.Transport

    def __init__(self, other: _End | None = None) -> None:
        self.other = other

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        tune(transport)

    def _open_other(self) -> asyncio.Transport | None:
        return self.other.transport if self.other and not self.other.transport.is_closing() else None

    def data_received(self, data: bytes) -> None:
        if other := self._open_other():
            other.write(data)

    def pause_writing(self) -> None:
        if other := self._open_other():
            other.pause_reading()

    def resume_writing(self) -> None:
        if other := self._open_other():
            other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if other := self._open_other():
            other.close()


class _Client(_End):
    """A client's connection. It buffers the first bytes until they show which protocol this is."""

    def __init__(self, port: ApiPort) -> None:
        super().__init__()
        self.dialing: asyncio.Task[None] | None = None
        self.grpc_peer = ""
        self._port = port
        self._opening = b""
        self._http: h11.Connection | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._port._clients.add(self)
        self._deadline = asyncio.get_running_loop().call_later(OPENING_SECONDS, self.abort)
        self._port._pending.add(self, self.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._port._clients.discard(self)
        self._port._pending.discard(self)
        if self._port._by_grpc_peer.get(self.grpc_peer) is self:
            del self._port._by_grpc_peer[self.grpc_peer]
        self._deadline.cancel()
        if self.dialing:
            self.dialing.cancel()

    def abort(self) -> None:
        self.transport.abort()
        if self.other:
            self.other.transport.abort()

    def data_received(self, data: bytes) -> None:
        if self.other:
            super().data_received(data)
        elif self._http:
            self._serve_http(self._http, data)
        else:
            self._opening += data
            if not HTTP2_PREFACE.startswith(self._opening[: len(HTTP2_PREFACE)]):
                self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD_BYTES)
                self._serve_http(self._http, self._opening)
            elif len(self._opening) >= len(HTTP2_PREFACE) and not self.dialing:
                self.transport.pause_reading()
                self.dialing = self._port._background.start(self._relay())

    async def _relay(self) -> None:
        end = _End(self)
        try:
            await self._port._dial(self, end)
        except OSError:
            self.abort()
            return
        if self.transport.is_closing() or end.transport.is_closing():
            end.transport.abort()
            self.abort()
            return
        self.other = end
        self._deadline.cancel()
        self.transport.resume_reading()
        end.transport.write(self._opening)
        self._opening = b""

    def _serve_http(self, http: h11.Connection, data: bytes) -> None:
        if http.our_state is h11.MUST_CLOSE:
            return
        http.receive_data(data)
        try:
            request = http.next_event()
        except h11.RemoteProtocolError:
            self._reply(http, HTTPStatus.BAD_REQUEST, b"the request is not valid HTTP\n", head_only=False)
            return
        if isinstance(request, h11.Request):
            self._reply(http, *self._port._answer(request), head_only=request.method == b"HEAD")

    def _reply(self, http: h11.Connection, status: HTTPStatus, body: bytes, head_only: bool) -> None:
        headers = [("content-type", "text/plain"), ("content-length", str(len(body))), _CLOSE]
        head = http.send(h11.Response(status_code=status.value, headers=headers, reason=status.phrase))
        self.transport.write(head + (b"" if head_only else http.send(h11.Data(data=body))))
        http.send(h11.EndOfMessage())
        if self.transport.can_write_eof():  # A close could reset the reply while a body still arrives.
            self.transport.write_eof()
        else:
            self.transport.close()


def relay_to(host: str, port: int, ssl_context: ssl.SSLContext | None = None) -> Handler:
    """A replacement for `Router.handle` that passes the whole connection on, with half-closes and resets."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = SocketStream(reader, writer)
        try:
            with suppress(OSError):
                async with asyncio.timeout(OPENING_SECONDS):
                    leader = SocketStream(*await asyncio.open_connection(host, port, ssl=ssl_context))
                await splice(client, leader)
                await asyncio.gather(client.close(), leader.close())
        finally:
            client.reset("the leader cannot be reached")

    return handle
