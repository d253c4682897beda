"""Passes requests for `get_host(PORT)` to that port in the sandbox, through the router."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import h11
import httpx
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from ax_api.e2b import api_keys, connect, records, web
from ax_api.e2b.directory import ACCESS, TRAFFIC, Directory, Sandbox, directory_of
from ax_api.e2b.interpreter.sandbox import address as interpreter
from substrate import ActorInfo, errors
from substrate.model.previews import check_port
from substrate.system.background import until_one_ends

HOST = re.compile(rf"([0-9]{{1,5}})-({records.ID})\.")
TRAFFIC_TOKEN = "e2b-traffic-access-token"
OURS = ("ate-", "e2b-sandbox-", TRAFFIC_TOKEN)
HOP_BY_HOP = (b"connection", b"keep-alive", b"transfer-encoding")
RELAYED_BYTES = 1 << 16


def target_of(headers: Headers) -> tuple[str, int] | None:
    """The sandbox and the port that a request names, unless it is for the API or for envd."""
    if found := HOST.match(headers.get("host", "").lower()):
        id, port = found[2], found[1]
    else:
        id, port = headers.get("e2b-sandbox-id", ""), headers.get("e2b-sandbox-port", str(records.ENVD_PORT))
    if not re.fullmatch("[0-9]{1,5}", port):
        raise errors.InvalidArgument(f"{port[:80]!r} is not a port")
    return None if int(port) == records.ENVD_PORT else (id, int(port))


async def forward(scope: Scope, receive: Receive, send: Send) -> None:
    request = Request(scope, receive)
    has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
    path = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    async with _exchange(request, path, request.stream() if has_body else None) as reply:

        async def body() -> AsyncGenerator[bytes, None]:
            async for chunk in reply.aiter_raw():
                yield chunk

        response = web.Streamed(body(), None, reply.status_code)
        response.raw_headers = [each for each in reply.headers.raw if each[0].lower() not in HOP_BY_HOP]
        await response(scope, receive, send)


class Upgrade(asyncio.StreamReaderProtocol):
    """uvicorn's protocol for a WebSocket. It relays bytes, so the two ends agree on all the rest."""

    def __init__(self, request_state: dict[str, Any], **_: object) -> None:
        super().__init__(asyncio.StreamReader(), self._serve)
        self._state = request_state

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, httpx.HTTPError):
                await self._relay(reader, writer)
        except Exception as error:
            refusal = web.error_reply(error)
            writer.write(_head(refusal.status_code, refusal.raw_headers) + refusal.body)
        finally:
            writer.close()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        parser = h11.Connection(h11.SERVER)
        try:
            parser.receive_data(await reader.readuntil(b"\r\n\r\n"))
            head = parser.next_event()
        except (h11.RemoteProtocolError, asyncio.LimitOverrunError):
            raise errors.InvalidArgument("the request is not valid HTTP") from None
        assert isinstance(head, h11.Request)
        scope = {
            "type": "http",
            "method": head.method.decode(),
            "headers": head.headers,
            "state": self._state,
        }
        async with _exchange(Request(scope), head.target, None) as reply:
            if reply.status_code != 101:
                headers = [each for each in reply.headers.raw if each[0].lower() not in HOP_BY_HOP]
                writer.write(_head(reply.status_code, [*headers, (b"connection", b"close")]))
                async for chunk in reply.aiter_raw():
                    writer.write(chunk)
                    await writer.drain()
                return
            writer.write(_head(101, reply.headers.raw))
            stream = reply.extensions["network_stream"]

            async def inward() -> None:
                while data := await reader.read(RELAYED_BYTES):
                    await stream.write(data)

            async def outward() -> None:
                while data := await stream.read(RELAYED_BYTES):
                    writer.write(data)
                    await writer.drain()

            with suppress(Exception):  # Whichever end broke, nothing more can be said on this connection.
                await until_one_ends(inward(), outward())


@asynccontextmanager
async def _exchange(
    request: Request, path: bytes, body: AsyncIterator[bytes] | None
) -> AsyncIterator[httpx.Response]:
    directory, replied = directory_of(request), False
    if not (target := target_of(request.headers)):
        raise web.unsupported("WebSockets, except to a sandbox's host")
    id, port = target
    try:
        if not re.fullmatch(records.ID, id):
            raise records.not_found(id)
        sandbox, info, is_owner = await _authorize(request, directory, id, port)
        check_port(info.spec, port)
        await sandbox.admit(info)
        network = sandbox.record.network
        replaced = {"ate-target-port": str(port)}
        if is_owner:
            replaced[interpreter.VARIABLES_HEADER] = json.dumps(sandbox.record.env)
        elif port == interpreter.PORT:
            replaced[interpreter.VISITOR_HEADER] = "true"
        if network and network.mask_request_host:
            replaced["host"] = network.mask_request_host.replace("${PORT}", str(port))
        headers = [
            (name.encode("latin-1"), value.encode("latin-1"))
            for name, value in request.headers.items()
            if name not in replaced and not _is_ours(directory, name, value)
        ] + [(name.encode(), value.encode()) for name, value in replaced.items()]
        async with sandbox.actor.stream(
            request.method, path.decode("latin-1"), timeout=None, headers=headers, content=body
        ) as reply:
            replied = True
            yield reply
    except errors.Error as error:
        if replied:
            raise
        if isinstance(error, errors.ConnectionLost):  # SDKs look for these words.
            raise web.Failure(
                502, f"The sandbox runs, but its port is not open or gave no reply: {error}"
            ) from None
        raise await connect.failure_of(request, error) from None


async def _authorize(
    request: Request, directory: Directory, id: str, port: int
) -> tuple[Sandbox, ActorInfo, bool]:
    """The sandbox, and whether its owner calls its interpreter.

    A request that needs a token is made with that token's key, so it ends when the key does.
    """
    sandbox, info = await directory.by_id(id)
    if (network := sandbox.record.network) and network.allow_public_traffic is False:
        if not (found := await directory.as_holder(TRAFFIC, request.headers.get(TRAFFIC_TOKEN, ""), id)):
            raise errors.PermissionDenied(
                f"the sandbox is not public: send its token in the header {TRAFFIC_TOKEN}"
            )
        sandbox, info = found
    token = request.headers.get("x-access-token", "")
    if port == interpreter.PORT and (found := await directory.as_holder(ACCESS, token, id)):
        return *found, True
    return sandbox, info, False


def _is_ours(directory: Directory, name: str, value: str) -> bool:
    """Whether a header is for us. A program in the sandbox may use the last two names for its own keys."""
    return (
        name.startswith(OURS)
        or (name == "x-access-token" and directory.id_of(value) is not None)
        or (name == "x-api-key" and value.startswith(api_keys.PREFIX))
    )


def _head(status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
    lines = [b"HTTP/1.1 %d %s" % (status, httpx.codes.get_reason_phrase(status).encode())]
    return b"\r\n".join([*lines, *(name + b": " + value for name, value in headers), b"", b""])
