"""Lets an extension call the Control API in its own process, without gRPC's cost of a millisecond a call."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import grpc

from substrate.control.api.interceptor import CallInterceptor

Metadata = Sequence[tuple[str, str]]


class LocalChannel:
    """A channel for a stub. Unary calls go straight to the servicer, by way of the interceptor.

    They fail with the same errors as over gRPC, but can only be awaited. Streams use `channel`.
    """

    def __init__(self, channel: grpc.aio.Channel, servicer: object, interceptor: CallInterceptor) -> None:
        self._channel, self._servicer, self._interceptor = channel, servicer, interceptor

    def __getattr__(self, shape: str) -> Any:
        return getattr(self._channel, shape)

    def unary_unary(self, path: str, **_: object) -> Callable[..., Awaitable[Any]]:
        own = getattr(self._servicer, path.rpartition("/")[2])
        method = cache(lambda: self._interceptor.wrap(path, "unary_unary", own))  # Late: it adds metrics.

        async def call(request: object, *, metadata: Metadata, timeout: float | None = None) -> Any:
            context: Any = _Context(metadata)
            try:
                async with asyncio.timeout(timeout):
                    return await method()(copy.deepcopy(request), context)  # A method may change its request.
            except TimeoutError:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded", ())
            except asyncio.CancelledError:
                if (caller := asyncio.current_task()) and caller.cancelling():
                    raise
                await context.abort(grpc.StatusCode.CANCELLED, "Cancelled", ())  # It awaited work that was.

        return call


class _Context:
    """What the interceptor and the methods use of a call's context."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata

    def invocation_metadata(self) -> Metadata:
        return self._metadata

    def peer(self) -> str:
        return ""

    def code(self) -> None:
        return None

    def cancelled(self) -> bool:
        return False

    def set_trailing_metadata(self, _: Metadata) -> None:
        pass

    async def abort(self, code: grpc.StatusCode, details: str, trailers: Metadata) -> NoReturn:
        raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)
