"""envd's plain HTTP routes: the content of files, with a token or a signed URL, and its health."""

from __future__ import annotations

import posixpath
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ax_api.e2b import connect, uploads, web
from ax_api.e2b.connect import Call, in_home
from ax_api.e2b.directory import directory_of
from substrate.errors import InvalidArgument, Unauthenticated

ANY_ORIGIN = {"Access-Control-Allow-Origin": "*"}  # A page may use a signed URL. No cookie gives any right.


class Query(msgspec.Struct):
    path: str = ""
    username: str = ""
    signature: str = ""
    signature_expiration: int | None = None


async def download(request: Request) -> Response:
    call, path = await _admit(request, "read")
    chunks = call.actor.read_chunks(in_home(path), user=call.file_user)
    first = await anext(chunks, b"")  # So that an error can still choose the status.

    async def content() -> AsyncGenerator[bytes, None]:
        async with aclosing(chunks):
            yield first
            async for chunk in chunks:
                yield chunk

    response = web.Streamed(content(), "application/octet-stream")
    response.headers["Content-Disposition"] = (
        f"attachment; filename*=UTF-8''{quote(posixpath.basename(path))}"
    )
    response.headers.update(ANY_ORIGIN)
    return response


async def upload(request: Request) -> Response:
    call, path = await _admit(request, "write")
    written = [await _write(call, name, content) async for name, content in _files(request, path)]
    if not written:
        raise InvalidArgument("the body has no part that is named `file`")
    return web.reply(written, headers=ANY_ORIGIN)


async def health(request: Request) -> Response:
    """Never wakes a sandbox that is only parked."""
    sandbox = (await connect.admit(request)).sandbox
    await sandbox.admit(await sandbox.actor.info())
    return web.reply(status=204)


async def _files(request: Request, path: str) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
    body: AsyncIterator[bytes] = request.stream()
    if (encoding := request.headers.get("content-encoding", "identity").lower()) == "gzip":
        body = uploads.gunzip(body)
    elif encoding != "identity":
        raise web.unsupported(f"the content encoding {encoding[:80]!r}")
    content_type = request.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/"):
        async for name, content in uploads.Form(body, content_type).files():
            yield path or name, content
    else:
        yield path, body


async def _write(call: Call, path: str, content: AsyncIterator[bytes]) -> object:
    if not path:
        raise InvalidArgument("the upload names no path")
    await call.actor.write_file(in_home(path), content, user=call.file_user)
    if not path.startswith("/"):
        path = (await call.actor.stat(in_home(path), user=call.file_user)).path
    path = posixpath.normpath(path)
    return {"name": posixpath.basename(path), "path": path, "type": "file"}


async def _admit(request: Request, operation: str) -> tuple[Call, str]:
    query, token = web.parse_query(request, Query), None
    if query.signature:
        expiry = "" if query.signature_expiration is None else f":{query.signature_expiration}"
        if query.signature_expiration is not None and query.signature_expiration < time.time():
            raise Unauthenticated("signature is already expired")
        signed = f"{query.path}:{operation}:{query.username}:"
        token = await directory_of(request).signer(query.signature, signed, expiry)
        # The signature covers the query's user alone.
        request.scope["headers"][:] = [
            each for each in request.scope["headers"] if each[0] != b"authorization"
        ]
    return await connect.admit(request, token, query.username), query.path


def _route(path: str, method: str, handle: Callable[[Request], Awaitable[Response]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            return await handle(request)
        except Exception as error:
            raise await connect.failure_of(request, error) from None

    return Route(path, endpoint, methods=[method])


routes = [
    _route("/files", "GET", download),
    _route("/files", "POST", upload),
    _route("/health", "GET", health),
]
