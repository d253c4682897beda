"""Requests, replies and header filters that HTTP/1 and HTTP/2 share, and the interface of a caller."""

from __future__ import annotations

from dataclasses import dataclass
from http import HTTPStatus
from typing import Protocol

from substrate.errors import InvalidArgument

Headers = list[tuple[bytes, bytes]]  # Names keep the case they came in.

MAX_HEAD_BYTES = 64 * 1024
_HOP_BY_HOP = frozenset(
    b"connection http2-settings keep-alive proxy-authenticate proxy-authorization proxy-connection "
    b"te transfer-encoding upgrade".split()
)
_FRAMING = frozenset({b"content-length", b"host"})


class HeadTooLarge(InvalidArgument):
    http_status = 431


class BodyTooLarge(InvalidArgument):
    http_status = 413


@dataclass(slots=True)
class Request:
    method: bytes
    target: bytes
    headers: Headers  # An HTTP/2 `:authority` is here as `host`.
    has_body: bool
    upgrade: bytes = b""  # The protocols that an HTTP/1.1 caller may switch to.
    grpc: bool = False
    body: bytes = b""  # The start of the body, to be sent with the head.


@dataclass(slots=True)
class Reply:
    status: int
    headers: Headers
    reason: bytes = b""
    ended: bool = False  # Nothing follows the head. gRPC tells this apart from an empty body.
    body: bytes = b""  # The start of the body, to be sent with the head.


class Caller(Protocol):
    """The client's end of one request."""

    request: Request
    replying: bool  # The final head has been sent.

    async def read_body(self) -> bytes | Headers:
        """The next piece of the body, and at its end the trailers."""

    async def send_reply(self, reply: Reply) -> None: ...

    async def write_body(self, data: bytes) -> None: ...

    async def end_body(self, trailers: Headers) -> None: ...


def values(headers: Headers, name: bytes) -> list[bytes]:
    return [value for key, value in headers if key.lower() == name]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """The items of a comma-separated header, in lower case."""
    return [item.strip().lower() for value in values(headers, name) for item in value.split(b",")]


def _hop_by_hop(headers: Headers) -> frozenset[bytes]:
    dropped = _HOP_BY_HOP.union(tokens(headers, b"connection")) - _FRAMING
    # It overrides any length, which may then be false.
    return dropped | {b"content-length"} if values(headers, b"transfer-encoding") else dropped


def request_headers(headers: Headers) -> Headers:
    """The headers that a proxy passes on. It answers Expect itself, since HTTP/1.0 servers never do."""
    dropped = _hop_by_hop(headers) | {b"ate-token", b"expect"}
    return [header for header in headers if header[0].lower() not in dropped]


def reply_headers(headers: Headers) -> Headers:
    """The headers that a proxy passes back. Only we may set the `ate-` ones."""
    dropped = _hop_by_hop(headers)
    return [each for each in headers if (name := each[0].lower()) not in dropped and name[:4] != b"ate-"]


async def send_whole(caller: Caller, status: int, headers: Headers, body: bytes) -> None:
    """Send a complete reply, adding its Content-Length."""
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    sent = b"" if caller.request.method == b"HEAD" else body
    await caller.send_reply(Reply(status, headers, HTTPStatus(status).phrase.encode(), body=sent))
    await caller.end_body([])
