"""A small HTTP/1 server on a `ByteStream`, for requests that fit in memory."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field

from substrate.errors import ConnectionLost, Error
from substrate.net.sockets import ByteStream
from substrate.proxy.http.error_replies import send_error
from substrate.proxy.http.http1 import Http1Caller
from substrate.proxy.http.messages import BodyTooLarge, Reply, send_whole


@dataclass(frozen=True)
class HttpRequest:
    method: str
    target: str  # The path and the query, as sent.
    headers: Mapping[str, str]  # Names in lower case; the last of a repeated header.
    body: bytes

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]


@dataclass(frozen=True)
class HttpResponse:
    status: int = 200
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = field(default_factory=dict)
    pieces: AsyncGenerator[bytes] | None = None  # In place of a body that may be large.


Handler = Callable[[HttpRequest], Awaitable[HttpResponse]]


async def serve_http(stream: ByteStream, handler: Handler, max_body: int = 1 << 20) -> None:
    """Answer requests until the client is done, then end the stream.

    An `Error` from the handler becomes its HTTP reply. Any other exception resets the stream and is
    raised. There is no idle limit: the client may be suspended, and a close would wake it.
    """
    caller = Http1Caller(stream)
    try:
        while await _answer(caller, handler, max_body) and caller.keep_alive():
            pass
        stream.write_eof()
    except ConnectionLost:
        stream.reset("the connection was lost")
    except BaseException:
        stream.reset("the server failed or stopped")
        raise


async def _answer(caller: Http1Caller, handler: Handler, max_body: int) -> bool:
    try:
        if not await caller.read_request():
            return False
        await _send(caller, await handler(await _whole_request(caller, max_body)))
    except Error as error:
        await send_error(caller, error)
    return True


async def _send(caller: Http1Caller, response: HttpResponse) -> None:
    headers = {"content-type": response.content_type, **response.headers}
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    if response.pieces is None:
        await send_whole(caller, response.status, encoded, response.body)
        return
    async with aclosing(response.pieces) as pieces:
        first = await anext(pieces, b"")  # Until now, an error can still be the reply.
        await caller.send_reply(Reply(response.status, encoded, b"OK", body=first))
        async for piece in pieces:
            await caller.write_body(piece)
    await caller.end_body([])


async def _whole_request(caller: Http1Caller, max_body: int) -> HttpRequest:
    body = bytearray()
    while isinstance(piece := await caller.read_body(), bytes):
        body += piece
        if len(body) > max_body:
            raise BodyTooLarge(f"the request's body is over the limit of {max_body} bytes")
    head = caller.request
    headers = {name.decode().lower(): value.decode("latin-1") for name, value in head.headers}
    return HttpRequest(head.method.decode(), head.target.decode("latin-1"), headers, bytes(body))
