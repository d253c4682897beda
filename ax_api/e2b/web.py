"""What every route shares: the caller's client, JSON in and out, streamed replies, and errors."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ax_api.e2b.clients import Clients
from ax_api.e2b.keys import Keys
from substrate import aio, errors
from substrate.system.background import Background, until_one_ends

log = logging.getLogger(__name__)

Body = TypeVar("Body")

MAX_BODY = 32 << 20


@dataclass
class State:
    keys: Keys
    clients: Clients
    disk_limit: int
    background: Background = field(default_factory=Background)


class Failure(Exception):
    """An error reply with exactly this status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def unsupported(what: str) -> Failure:
    return Failure(501, f"ax-substrate does not support {what}")


def state_of(request: HTTPConnection) -> State:
    return cast(State, request.state.shared)


def client_of(request: HTTPConnection) -> aio.Client:
    """The client that acts with the request's API key."""
    if "client" not in request.scope:
        raise errors.Unauthenticated('the header X-API-Key is missing: get a key with eval "$(ax e2b env)"')
    return cast(aio.Client, request.scope["client"])


async def parse(request: Request, kind: type[Body]) -> Body:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise errors.InvalidArgument(f"the request is over the limit of {MAX_BODY >> 20} MiB")
    return decode(body, kind)


def decode(data: bytes | bytearray, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise errors.InvalidArgument(f"the request is not valid: {error}") from None


def parse_query(request: Request, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise errors.InvalidArgument(f"the query is not valid: {error}") from None


def reply(content: object = None, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    if status == 204:
        return Response(status_code=status)
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def as_failure(error: Exception) -> Failure:
    match error:
        case Failure():
            return error
        case HTTPException():
            return Failure(error.status_code, error.detail)
        case ClientDisconnect():
            return Failure(400, "the request broke off")
        case errors.NoCapacity():
            return Failure(429, str(error))
        case errors.Unavailable():
            return Failure(503, str(error))
        case errors.Error():
            # SDKs take 409 for "already done", and repeat a request after 502 and 504.
            kept = error.http_status < 409 or isinstance(error, errors.AlreadyExists)
            return Failure(error.http_status if kept else 500, str(error))
    log.error("a request failed", exc_info=error)
    return Failure(500, f"the server failed ({type(error).__name__}); its log has the details")


def error_reply(error: Exception) -> Response:
    failure = as_failure(error)
    return reply({"code": failure.status, "message": str(failure)}, failure.status)


class Streamed(Response):
    """A reply that is sent as it is made. Its source is closed as soon as the client leaves."""

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str | None, status: int = 200):
        self._chunks, self.media_type, self.status_code = chunks, media_type, status
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with aclosing(self._chunks):
            await send(
                {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
            )
            await until_one_ends(*self._jobs(send), until_client_leaves())
        await send({"type": "http.response.body"})

    def _jobs(self, send: Send) -> list[Coroutine[Any, Any, None]]:
        return [self._send_all(send)]

    async def _send_all(self, send: Send) -> None:
        async for chunk in self._chunks:
            await self._send(send, chunk)

    async def _send(self, send: Send, chunk: bytes) -> None:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
