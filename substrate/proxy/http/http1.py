"""HTTP/1 over a `ByteStream`, on h11: server (`Http1Caller`) and client (`Http1Backend`)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import h11

from substrate.errors import ConnectionLost, Error, InvalidArgument
from substrate.net.sockets import ByteStream
from substrate.proxy.http.messages import (
    MAX_HEAD_BYTES,
    Headers,
    HeadTooLarge,
    Reply,
    Request,
    tokens,
    values,
)


class _Peer:
    def __init__(self, stream: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self._stream = stream
        self._http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._sends_chunks = False
        self._peeked: object = h11.NEED_DATA

    def _translate(self, error: h11.RemoteProtocolError) -> Error:
        raise NotImplementedError

    async def _next(self) -> object:
        while (event := self._peek()) is h11.NEED_DATA:
            self._http.receive_data(await self._stream.read())
        self._peeked = h11.NEED_DATA
        if isinstance(event, h11.RemoteProtocolError):
            raise self._translate(event)
        return event

    def _peek(self) -> object:
        """The next event or error, as far as the bytes that have arrived show it."""
        if self._peeked is h11.NEED_DATA:
            try:
                self._peeked = self._http.next_event()
            except h11.RemoteProtocolError as error:
                self._peeked = error
        return self._peeked

    def take_body(self) -> bytes:
        """The piece of the body that came with the head, so that both can be passed on in one write."""
        if not isinstance(event := self._peek(), h11.Data):
            return b""
        self._peeked = h11.NEED_DATA
        return bytes(event.data)

    @property
    def body_has_arrived(self) -> bool:
        return isinstance(self._peek(), h11.EndOfMessage)

    def _headers_of(self, event: h11.Request | h11.InformationalResponse | h11.Response) -> Headers:
        headers = event.headers.raw_items()
        # h11 checks only a head that is still incomplete.
        if sum(len(name) + len(value) + 4 for name, value in headers) > MAX_HEAD_BYTES:
            raise self._translate(h11.RemoteProtocolError("the headers are too large", 431))
        return headers

    async def _send(self, kind: Callable[..., h11.Event], body: bytes = b"", **fields: Any) -> None:
        data = self._http.send(kind(**fields)) or b""
        if body:
            data += self._http.send(h11.Data(body))
        if data:
            await self._stream.write(data)

    async def read_body(self) -> bytes | Headers:
        event = await self._next()
        if isinstance(event, h11.Data):
            return bytes(event.data)
        assert isinstance(event, h11.EndOfMessage)
        return event.headers.raw_items()

    async def write_body(self, data: bytes) -> None:
        await self._send(h11.Data, data=data)

    async def end_body(self, trailers: Headers) -> None:
        await self._send(h11.EndOfMessage, headers=trailers if self._sends_chunks else [])

    @property
    def bytes_after_upgrade(self) -> bytes:
        return self._http.trailing_data[0]


class Http1Caller(_Peer):
    """The server side of a connection. `request` is the one being answered now."""

    def __init__(self, stream: ByteStream, is_last: Callable[[], bool] = lambda: False) -> None:
        """`is_last` says whether a reply should tell the client to send no more on this connection."""
        super().__init__(stream, h11.SERVER)
        self._is_last = is_last
        self._reset_request()

    def _reset_request(self) -> None:
        self.request = Request(b"", b"", [], has_body=False)
        self.replying = False
        self._peeked = h11.NEED_DATA

    def _translate(self, error: h11.RemoteProtocolError) -> Error:
        if error.error_status_hint == 431:
            return HeadTooLarge(f"the request's headers are over the limit of {MAX_HEAD_BYTES} bytes")
        return InvalidArgument(f"the request is not valid HTTP: {str(error)[:200]}")

    async def read_request(self) -> bool:
        """Wait for the next head. False if the client closed instead."""
        event = await self._next()
        if not isinstance(event, h11.Request):
            return False
        self.request.method = event.method  # An error in reply to HEAD has no body.
        headers = self._headers_of(event)
        chunked, lengths = values(headers, b"transfer-encoding"), values(headers, b"content-length")
        if chunked and lengths:
            raise InvalidArgument("the request has both Content-Length and Transfer-Encoding: send one")
        has_body = bool(chunked) or any(map(int, lengths))
        self.request = Request(event.method, event.target, headers, has_body, self._upgrade_of(headers))
        if not has_body:
            await self._next()
        return True

    def _upgrade_of(self, headers: Headers) -> bytes:
        if self.is_http10 or b"upgrade" not in tokens(headers, b"connection"):
            return b""
        # After a switch to h2c, later requests would reach this actor unrouted, tokens and all.
        if b"h2c" in tokens(headers, b"upgrade"):
            return b""
        return b", ".join(values(headers, b"upgrade"))

    async def read_body(self) -> bytes | Headers:
        if not self.request.has_body:
            return []
        if self._http.they_are_waiting_for_100_continue:
            await self.send_reply(Reply(100, [], b"Continue"))
        return await super().read_body()

    async def send_reply(self, reply: Reply) -> None:
        status, headers, reason = reply.status, reply.headers, reply.reason
        if status < 200:
            if not self.is_http10:
                await self._send(
                    h11.InformationalResponse, status_code=status, headers=headers, reason=reason
                )
            self.replying = status == 101
            return
        if self.still_sending or self._is_last():
            headers = [*headers, (b"connection", b"close")]
        self._sends_chunks = not (self.is_http10 or values(headers, b"content-length"))
        self.replying = True
        await self._send(h11.Response, reply.body, status_code=status, headers=headers, reason=reason)

    @property
    def is_http10(self) -> bool:
        return self._http.their_http_version != b"1.1"

    @property
    def still_sending(self) -> bool:
        return self._http.their_state in (h11.SEND_BODY, h11.ERROR)

    @property
    def upgraded(self) -> bool:
        return self._http.our_state is h11.SWITCHED_PROTOCOL

    @property
    def replied(self) -> bool:
        return self._http.our_state in (h11.DONE, h11.MUST_CLOSE)

    def keep_alive(self) -> bool:
        """Make ready for another request, if the connection can carry one."""
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        self._reset_request()
        return True


class Http1Backend(_Peer):
    """The client side of one request, on a connection of its own."""

    def __init__(self, stream: ByteStream) -> None:
        super().__init__(stream, h11.CLIENT)

    def _translate(self, error: h11.RemoteProtocolError) -> Error:
        if error.error_status_hint == 431:
            return ConnectionLost(f"the actor's headers are over the limit of {MAX_HEAD_BYTES} bytes")
        if self._http.trailing_data[1]:
            return ConnectionLost("the actor closed the connection before its reply was complete")
        return ConnectionLost(f"the actor's reply is not valid HTTP/1: {str(error)[:200]}")

    async def send_request(self, request: Request) -> None:
        method, headers = request.method, list(request.headers)
        if not values(headers, b"host"):  # HTTP/1.0 needs none.
            headers.append((b"Host", b"localhost"))
        if not values(headers, b"content-length"):
            if request.has_body:
                self._sends_chunks = True
                headers.append((b"Transfer-Encoding", b"chunked"))
            elif method in (b"POST", b"PUT", b"PATCH"):
                headers.append((b"Content-Length", b"0"))
        if request.upgrade:
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", request.upgrade)]
        else:
            headers.append((b"Connection", b"close"))
        await self._send(h11.Request, request.body, method=method, target=request.target, headers=headers)

    async def _send(self, kind: Callable[..., h11.Event], body: bytes = b"", **fields: Any) -> None:
        try:
            await super()._send(kind, body, **fields)
        except h11.LocalProtocolError as error:  # HTTP/2 lets through what HTTP/1 cannot say.
            raise InvalidArgument(f"the request is not valid HTTP: {str(error)[:200]}") from None

    async def read_reply(self) -> Reply:
        event = await self._next()
        if not isinstance(event, h11.InformationalResponse | h11.Response):
            raise ConnectionLost("the actor closed the connection without a reply")
        return Reply(event.status_code, self._headers_of(event), event.reason)
