"""Passes calls to whichever server leads, each with its caller's token, and none twice."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from substrate import errors
from substrate.control.api.interceptor import shape_of
from substrate.control.api.server import OPTIONS, STOP_GRACE_SECONDS, Handlers
from substrate.control.api.write_override import WriteOverride
from substrate.control.auth.guard import Context
from substrate.control.peers.leader_link import ELECTION_SECONDS
from substrate.system.background import Background

POLL_SECONDS = 0.02
_PASSED_ON = ("authorization", "ate-target-actor")  # AX's guest services name their Task in the second.
_UNMARKED_UPLOAD = "/ateenv.v1alpha.FileSystemService/WriteFile"  # No message says that it is the last.
_CHANNEL_OPTIONS = [
    *OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),
]


class Interruption:
    """Ends the blocks that it covers, with Unavailable."""

    def __init__(self, reason: str) -> None:
        self._reason = reason
        self._scopes: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def covering(self) -> AsyncIterator[None]:
        self._scopes.add(scope := asyncio.timeout(None))
        try:
            async with scope:
                yield
        except TimeoutError:
            if scope.expired():
                raise errors.Unavailable(self._reason) from None
            raise
        finally:
            self._scopes.discard(scope)

    async def interrupt_after(self, seconds: float) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self._scopes:
                        await asyncio.sleep(POLL_SECONDS)
        finally:
            self.interrupt()

    def interrupt(self) -> None:
        while self._scopes:
            self._scopes.pop().reschedule(0)


class LeaderCalls:
    """Messages stay encoded. `relay` is a Unix socket that leads to the other server that leads."""

    def __init__(self, relay: Path) -> None:
        self._relay = relay
        self._own: Handlers | None = None
        self._channel: grpc.aio.Channel | None = None
        self._deposal = Interruption("this server no longer leads the cluster")
        self._change = Interruption("the leading server changed during the call")
        self._background = Background()

    @asynccontextmanager
    async def leading(self, handlers: Handlers) -> AsyncIterator[None]:
        self._own = handlers
        try:
            yield
        finally:
            self._own = None
            await self._deposal.interrupt_after(STOP_GRACE_SECONDS)

    def leader_changed(self, *, another_leads: bool) -> None:
        """A new channel, since the old one may still seem ready."""
        self._change.interrupt()
        if self._channel:
            self._background.start(self._channel.close(1))
        self._channel = (
            grpc.aio.insecure_channel(f"unix:{self._relay}", _CHANNEL_OPTIONS) if another_leads else None
        )

    async def call(self, path: str, shape: str, request: Any, context: Context) -> bytes | None:
        """Returns the reply, unless that is a stream. Raises Unavailable, or aborts as the leader did."""
        target = await self._find_leader()
        if isinstance(target, Handlers):
            async with self._deposal.covering():
                return await _call_here(await target.find(path), request, context)
        async with self._change.covering():
            return await _call_there(target, path, shape, request, context)

    async def _find_leader(self) -> Handlers | grpc.aio.Channel:
        deadline = asyncio.get_running_loop().time() + ELECTION_SECONDS
        while not self._own:
            if self._channel and self._channel.get_state(True) is grpc.ChannelConnectivity.READY:
                return self._channel
            if asyncio.get_running_loop().time() > deadline:
                raise errors.Unavailable("the cluster has no leader that this server can reach")
            await asyncio.sleep(POLL_SECONDS)
        return self._own


async def _call_here(handler: Any, request: Any, context: Context) -> bytes | None:
    if handler is None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
    decode, encode = handler.request_deserializer, handler.response_serializer
    request = (decode(each) async for each in request) if handler.request_streaming else decode(request)
    method = getattr(handler, shape_of(handler))
    if handler.response_streaming:
        await method(request, WriteOverride(context, lambda message: context.write(encode(message))))
        return None
    return bytes(encode(await method(request, context)))


async def _whole(requests: AsyncIterator[bytes], context: Context) -> AsyncIterator[bytes]:
    """gRPC also ends the requests when their caller leaves, which must not reach the leader as their end."""
    async for request in requests:
        yield request
    await context.send_initial_metadata(())  # Fails in that case, and so cancels the leader's call.


async def _call_there(
    channel: grpc.aio.Channel, path: str, shape: str, request: Any, context: Context
) -> bytes | None:
    metadata = [(key, value) for key, value in context.invocation_metadata() or () if key in _PASSED_ON]
    if path == _UNMARKED_UPLOAD:
        request = _whole(request, context)
    call = getattr(channel, shape)(path)(request, metadata=metadata)  # Its caller's deadline cancels it.
    reply: bytes | None = None
    try:
        if shape.endswith("unary"):
            reply = await call
        else:
            async for message in call:
                await context.write(message)
        context.set_trailing_metadata(tuple(await call.trailing_metadata()))
    except grpc.aio.AioRpcError as error:
        trailers = tuple(error.trailing_metadata() or ())
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) and not trailers:
            raise errors.Unavailable("the leading server was lost during the call") from None
        await context.abort(error.code(), error.details() or "", trailers)
    finally:
        call.cancel()
    return reply
