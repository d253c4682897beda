"""Forwards one request to a running actor, and its reply to the client."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace

from substrate.errors import ConnectionLost
from substrate.net.sockets import ByteStream, SocketStream, splice
from substrate.proxy.http.http1 import Http1Backend, Http1Caller
from substrate.proxy.http.http2_ends import GrpcBackend
from substrate.proxy.http.messages import Caller, Reply, Request, reply_headers, request_headers, values
from substrate.proxy.inbound.local_origin import LocalOrigin
from substrate.proxy.interfaces import Connection

Backend = Http1Backend | GrpcBackend


async def forward(
    caller: Caller, client: SocketStream, connection: Connection, origin: LocalOrigin | None
) -> None:
    """Forward the request and its whole reply. On any failure the actor sees a reset, never a clean end."""
    wire, request = connection.stream, caller.request
    if origin:
        request = replace(request, headers=origin.request_headers())
    backend = GrpcBackend(wire) if request.grpc else Http1Backend(wire)
    upload: asyncio.Task[Exception | None] | None = None
    try:
        # A failed write is ignored: the read then fails with a better error, such as that nothing listens.
        with suppress(ConnectionLost):
            http1 = caller if request.has_body and isinstance(caller, Http1Caller) else None
            await backend.send_request(_passed_on(request, http1.take_body() if http1 else b""))
            if not request.has_body:
                await backend.end_body([])
            elif not (http1 and http1.body_has_arrived):
                upload = asyncio.create_task(_upload(caller, backend, wire))
            elif failure := await _upload(caller, backend, wire):
                raise failure
        while (reply := await backend.read_reply()).status < 200 and reply.status != 101:
            if reply.status != 100:
                await caller.send_reply(replace(reply, headers=reply_headers(reply.headers)))
        headers = [
            *reply_headers(reply.headers),
            (b"ate-tier", connection.tier.encode()),
            (b"ate-rollbacks", b"%d" % connection.rollbacks),
        ]
        if origin:
            headers = origin.reply_headers(headers)
        if reply.status == 101:
            assert isinstance(caller, Http1Caller) and isinstance(backend, Http1Backend)
            if upload and (failure := await upload):
                raise failure
            headers.append((b"Connection", b"Upgrade"))
            headers += [(b"Upgrade", protocol) for protocol in values(reply.headers, b"upgrade")]
            await caller.send_reply(replace(reply, headers=headers))
            await client.write(backend.bytes_after_upgrade)
            if early := caller.bytes_after_upgrade:
                client.unread(early)
            await splice(client, wire)
        else:
            body = backend.take_body() if isinstance(backend, Http1Backend) else b""
            await caller.send_reply(Reply(reply.status, headers, reply.reason, reply.ended, body))
            while isinstance(piece := await backend.read_body(), bytes):
                await caller.write_body(piece)
            await caller.end_body(reply_headers(piece))
    except BaseException as error:
        wire.reset("the request was abandoned")
        if isinstance(error, ConnectionLost) and upload and upload.done() and (cause := upload.result()):
            raise cause from None
        raise
    finally:
        if upload:
            upload.cancel()


def _passed_on(request: Request, body: bytes) -> Request:
    headers = request_headers(request.headers)
    return Request(
        request.method, request.target, headers, request.has_body, request.upgrade, request.grpc, body
    )


async def _upload(caller: Caller, backend: Backend, wire: ByteStream) -> Exception | None:
    """Send the request's body while the reply is read. If it is invalid, reset and return the error."""
    try:
        while isinstance(piece := await caller.read_body(), bytes):
            await backend.write_body(piece)
        await backend.end_body(request_headers(piece))
    except ConnectionLost:
        pass  # An actor may reply early and stop reading. A caller that left is noticed elsewhere.
    except Exception as error:
        wire.reset("the request's body was not valid")
        return error
    return None
