"""The Connect protocol with its JSON codec, in which SDKs call envd, and what all calls to envd share."""

from __future__ import annotations

import asyncio
import base64
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Send

from ax_api.e2b import web
from ax_api.e2b.directory import Sandbox, directory_of
from substrate import aio, errors

Message = TypeVar("Message")

ENVELOPE = struct.Struct("!BI")  # flags, length
LAST = 2
STREAM_TYPE = "application/connect+json"
KEEPALIVE_SECONDS = 50
CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


@dataclass(frozen=True)
class Call:
    sandbox: Sandbox
    user: str  # Empty: the actor's own.

    @property
    def actor(self) -> aio.Actor:
        return self.sandbox.actor

    @property
    def file_user(self) -> str:
        return self.user or "~"


def in_home(path: str) -> str:
    """As on E2B, a relative path starts in the user's home."""
    return path if path.startswith("/") or f"{path}/".startswith("~/") else f"~/{path}"


async def admit(request: Request, token: str | None = None, user: str | None = None) -> Call:
    """The sandbox and the user of a call. A paused sandbox is resumed if it allows that."""
    sandbox = await directory_of(request).by_token(token or request.headers.get("x-access-token", ""))
    if request.headers.get("e2b-sandbox-id", sandbox.actor.name) != sandbox.actor.name:
        raise errors.Unauthenticated("the access token is for another sandbox")
    request.state.sandbox = sandbox
    if sandbox.record.auto_resume:  # Otherwise the call itself finds out, which saves a round trip.
        await sandbox.admit(await sandbox.actor.info())
    return Call(sandbox, user or _basic_user(request) or sandbox.record.user)


async def failure_of(request: Request, error: Exception) -> web.Failure:
    """The error as envd, or the proxy in front of it, would report it. SDKs look for `was not found`."""
    if isinstance(error, errors.ConnectionLost) and (sandbox := getattr(request.state, "sandbox", None)):
        try:
            if (info := await sandbox.actor.info()).explicitly_suspended:
                error = errors.Suspended()
            elif info.state == "Deleting":
                error = errors.NotFound()
        except errors.Error as cause:
            error = cause
    match error:
        case errors.Suspended():
            return web.Failure(502, "The sandbox was not found running: it is paused, so connect to it first")
        case errors.NotFound() if not isinstance(error, errors.Missing):
            return web.Failure(502, "The sandbox was not found: it was killed, or its time-out has passed")
        case errors.ConnectionLost():
            return web.Failure(502, str(error))
        case errors.UnknownUser():
            return web.Failure(401, str(error))
        case errors.IsAFolder():
            return web.Failure(400, f"{error}: the path is a directory")  # Inspect looks for these words.
        case TimeoutError():
            return web.Failure(504, str(error) or "the call's deadline has passed")
    return web.as_failure(error)


def unary(path: str, kind: type[Message], handle: Callable[[Call, Message], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            call = await admit(request)
            _require_type(request, "application/json")
            message = await web.parse(request, kind)
            async with asyncio.timeout(deadline_of(request)):
                return web.reply(await handle(call, message))
        except Exception as error:
            failure = await failure_of(request, error)
            return web.reply(_error(failure), failure.status)

    return Route(path, endpoint, methods=["POST"])


Handler = Callable[[Call, Message, float | None], AsyncGenerator[object, None]]


def server_stream(path: str, kind: type[Message], handle: Handler[Message], keepalive: object) -> Route:
    """`handle` also gets the seconds until the call's deadline."""

    async def endpoint(request: Request) -> Response:
        try:
            call, seconds = await admit(request), deadline_of(request)
            received = [message async for message in _messages(request, kind, most=1)]
            if not received:
                raise errors.InvalidArgument("the call sent no message")
        except Exception as error:
            return Response(await _last_frame(request, error), media_type=STREAM_TYPE)
        interval = _number(request, "keepalive-ping-interval") or KEEPALIVE_SECONDS
        return _Replies(_frames(request, handle(call, received[0], seconds), seconds), keepalive, interval)

    return Route(path, endpoint, methods=["POST"])


def client_stream(
    path: str, kind: type[Message], handle: Callable[[Call, AsyncIterator[Message]], Awaitable[object]]
) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            async with asyncio.timeout(deadline_of(request)):
                frames = _frame(await handle(await admit(request), _messages(request, kind))) + _frame(
                    {}, LAST
                )
        except Exception as error:
            frames = await _last_frame(request, error)
        return Response(frames, media_type=STREAM_TYPE)

    return Route(path, endpoint, methods=["POST"])


def deadline_of(request: Request) -> float | None:
    return _number(request, "connect-timeout-ms") / 1000 or None


class _Replies(web.Streamed):
    def __init__(self, frames: AsyncGenerator[bytes, None], keepalive: object, interval: float) -> None:
        super().__init__(frames, STREAM_TYPE)
        self._keepalive, self._interval, self._begun = keepalive, interval, False

    def _jobs(self, send: Send) -> list[Coroutine[Any, Any, None]]:
        return [*super()._jobs(send), self._keep_alive(send)]

    async def _send(self, send: Send, chunk: bytes) -> None:
        self._begun = chunk[0] != LAST
        await super()._send(send, chunk)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._interval)
            if self._begun:  # SDKs take nothing but `start` as the first event.
                await self._send(send, _frame(self._keepalive))


async def _frames(
    request: Request, replies: AsyncGenerator[object, None], seconds: float | None
) -> AsyncGenerator[bytes, None]:
    deadline = seconds and asyncio.get_running_loop().time() + seconds
    try:
        async with aclosing(replies):
            while True:
                async with asyncio.timeout_at(deadline):
                    message = await anext(replies, None)
                if message is None:
                    break
                yield _frame(message)
    except Exception as error:
        yield await _last_frame(request, error)
    else:
        yield _frame({}, LAST)


async def _messages(request: Request, kind: type[Message], most: int = -1) -> AsyncIterator[Message]:
    _require_type(request, STREAM_TYPE)
    pending = bytearray()
    async for data in request.stream():
        pending += data
        while len(pending) >= ENVELOPE.size:
            flags, length = ENVELOPE.unpack_from(pending)
            if flags or length > web.MAX_BODY or not most:
                raise errors.InvalidArgument("a message is compressed, too large, or one too many")
            if len(pending) < (end := ENVELOPE.size + length):
                break
            yield web.decode(pending[ENVELOPE.size : end], kind)
            del pending[:end]
            most -= 1
    if pending:
        raise errors.InvalidArgument("the last message is cut short")


def _frame(message: object, flags: int = 0) -> bytes:
    payload = msgspec.json.encode(message)
    return ENVELOPE.pack(flags, len(payload)) + payload


async def _last_frame(request: Request, error: Exception) -> bytes:
    return _frame({"error": _error(await failure_of(request, error))}, LAST)


def _error(failure: web.Failure) -> dict[str, str]:
    return {"code": CODES.get(failure.status, "internal"), "message": str(failure)}


def _require_type(request: Request, expected: str) -> None:
    if (given := request.headers.get("content-type", "").partition(";")[0].strip()) != expected:
        raise web.unsupported(f"the content type {given[:80]!r} here: send {expected}")


def _number(request: Request, header: str) -> int:
    text = request.headers.get(header, "0")
    if not (text.isascii() and text.isdecimal() and len(text) <= 12):
        raise errors.InvalidArgument(f"the header {header} must be a whole number, not {text[:80]!r}")
    return int(text)


def _basic_user(request: Request) -> str:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return ""
    with suppress(ValueError):
        return base64.b64decode(credentials).decode().rpartition(":")[0]
    raise errors.Unauthenticated("the header Authorization does not hold a user's name")
