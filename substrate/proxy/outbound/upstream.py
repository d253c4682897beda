"""The HTTP client for requests that the server sends on an actor's behalf, with a credential added."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from substrate.errors import ConnectionLost, InvalidArgument, NoCapacity
from substrate.model.urls import Url
from substrate.net.sockets import SocketStream
from substrate.proxy.http.http1 import Http1Backend, Http1Caller
from substrate.proxy.http.messages import BodyTooLarge, Headers, Reply, Request, reply_headers
from substrate.proxy.outbound.dialer import Outbound
from substrate.system.tally import Tally

MAX_REQUEST_BYTES, MAX_ACTOR_BYTES = 32 << 20, 128 << 20


class Upstream(Http1Backend):
    def __init__(self, url: Url, socket: SocketStream) -> None:
        super().__init__(socket)
        self._url = url
        self.on_read: Callable[[bytes], None] = lambda _: None  # Gets each piece of the reply's body.

    async def ask(self, method: bytes, target: str, headers: Headers, body: bytes) -> Reply:
        headers = [(b"Host", self._url.authority.encode()), *headers]
        if body:
            headers.append((b"Content-Length", b"%d" % len(body)))
        try:
            await self.send_request(Request(method, target.encode(), headers, has_body=bool(body)))
            await self.write_body(body)
            await self.end_body([])
            while (reply := await self.read_reply()).status < 200:
                pass
        except ConnectionLost:
            raise ConnectionLost(f"{self._url.authority} ended the connection with no valid reply") from None
        headers = [header for header in reply_headers(reply.headers) if header[0].lower() != b"set-cookie"]
        return Reply(reply.status, [*headers, (b"Connection", b"close")], reply.reason)

    async def read(self) -> bytes:
        """The next piece of the reply's body, or none at its end."""
        piece = await self.read_body()
        self.on_read(piece := piece if isinstance(piece, bytes) else b"")
        return piece

    async def relay(self, reply: Reply, caller: Http1Caller) -> None:
        await caller.send_reply(reply)
        while piece := await self.read():
            await caller.write_body(piece)


@asynccontextmanager
async def connected(url: Url, dialling: Awaitable[Outbound]) -> AsyncIterator[Upstream]:
    outbound = await dialling
    socket = SocketStream(outbound.reader, outbound.writer)
    try:
        yield Upstream(url, socket)
    finally:
        socket.reset("done")


class Bodies:
    """Reads requests' bodies into memory, within a limit for each request and one for each actor."""

    def __init__(self) -> None:
        self._buffered: Tally[str] = Tally()

    @asynccontextmanager
    async def read(self, actor: str, caller: Http1Caller) -> AsyncIterator[bytearray]:
        body = bytearray()
        try:
            while isinstance(piece := await caller.read_body(), bytes):
                body += piece
                self._buffered.add(actor, len(piece))
                if len(body) > MAX_REQUEST_BYTES:
                    raise BodyTooLarge(f"the request is over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
                if self._buffered.get(actor, 0) > MAX_ACTOR_BYTES:
                    raise NoCapacity(
                        f"the requests under way are over the limit of {MAX_ACTOR_BYTES >> 20} MiB"
                    )
            yield body
        finally:
            self._buffered.remove(actor, len(body))


def filter_headers(headers: Headers, wanted: Callable[[str], bool]) -> Headers:
    return [header for header in reply_headers(headers) if wanted(header[0].decode().lower())]


def credential(secret: str) -> str:
    """A secret as a header value, without the byte-order mark or line ending that files often have."""
    key = secret.removeprefix("\ufeff").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InvalidArgument("the credential in the secret must be one line of ASCII text")
    return key
