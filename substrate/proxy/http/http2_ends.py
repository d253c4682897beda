"""HTTP/2 streams as the two ends of a request: a client's, and the router's to an actor."""

from __future__ import annotations

import re

from h2.events import RequestReceived

from substrate.errors import ConnectionLost
from substrate.net.sockets import ByteStream
from substrate.proxy.http.http2 import Http2Connection, Http2Stream
from substrate.proxy.http.messages import Headers, Reply, Request, tokens, values

_GRPC_TYPE = re.compile(rb"application/grpc($|[+;])", re.IGNORECASE)  # Not gRPC-Web, which is plain HTTP.
_STATUS = re.compile(rb"(?!101)[1-9]\d\d")


def _split(head: Headers) -> tuple[dict[bytes, bytes], Headers]:
    pseudo = {name: value for name, value in head if name.startswith(b":")}
    return pseudo, [(name, value) for name, value in head if name not in pseudo]


class Http2Caller(Http2Stream):
    def __init__(self, connection: Http2Connection, head: RequestReceived) -> None:
        super().__init__(connection, head.stream_id)
        pseudo, headers = _split(head.headers)
        if b":authority" in pseudo and not values(headers, b"host"):
            headers.insert(0, (b"host", pseudo[b":authority"]))
        is_grpc = any(map(_GRPC_TYPE.match, values(headers, b"content-type")))
        method, target = pseudo[b":method"], pseudo.get(b":path", b"")
        self.request = Request(method, target, headers, has_body=not head.stream_ended, grpc=is_grpc)
        self.replying = False
        self._expects_continue = b"100-continue" in tokens(headers, b"expect")

    async def read_body(self) -> bytes | Headers:
        if self._expects_continue and not self.replying:
            self._expects_continue = False
            await self.send_reply(Reply(100, []))
        return await super().read_body()

    async def send_reply(self, reply: Reply) -> None:
        self.replying = reply.status >= 200
        await self.write_head([(b":status", b"%d" % reply.status), *reply.headers], reply.ended)
        await self.write_body(reply.body)


class GrpcBackend(Http2Stream):
    """One call to an actor, on a cleartext HTTP/2 connection of its own."""

    def __init__(self, wire: ByteStream) -> None:
        connection = Http2Connection(wire)
        super().__init__(connection, stream_id=1)
        connection.background.start(connection.run())  # It ends when the wire is closed.

    async def send_request(self, request: Request) -> None:
        head = [
            (b":method", request.method),
            (b":scheme", b"http"),
            (b":authority", values(request.headers, b"host")[0]),
            (b":path", request.target),
            (b"te", b"trailers"),
            *(header for header in request.headers if header[0] != b"host"),
        ]
        await self.write_head(head, end=not request.has_body)

    async def read_reply(self) -> Reply:
        while not self._heads:
            await self._wait()
        head, ended = self._heads.popleft()
        pseudo, headers = _split(head)
        if not _STATUS.fullmatch(status := pseudo[b":status"]):
            raise ConnectionLost(f"the actor's reply has the invalid status {status[:20]!r}")
        return Reply(int(status), headers, ended=ended)
