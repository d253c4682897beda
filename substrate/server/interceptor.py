"""Gives every gRPC method's errors their status, and their class in the trailer."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc

from substrate import errors
from substrate.failures import as_user_error

log = logging.getLogger(__name__)

MAX_DETAILS = 1500  # Clients refuse large trailers, and a character can take nine bytes there.

Context = grpc.aio.ServicerContext[Any, Any]
_SHAPES: dict[str, Callable[..., Any]] = {
    "unary_unary": grpc.unary_unary_rpc_method_handler,
    "unary_stream": grpc.unary_stream_rpc_method_handler,
    "stream_unary": grpc.stream_unary_rpc_method_handler,
    "stream_stream": grpc.stream_stream_rpc_method_handler,
}


class ErrorInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._wrapped: dict[str, Any] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        if method not in self._wrapped:
            if (handler := await continuation(handler_call_details)) is None:
                return None
            shape = next(shape for shape in _SHAPES if getattr(handler, shape))
            behaviour = _guarded(method, getattr(handler, shape))
            self._wrapped[method] = _SHAPES[shape](
                behaviour, handler.request_deserializer, handler.response_serializer
            )
        return self._wrapped[method]


def _guarded(method: str, behaviour: Callable[..., Any]) -> Callable[..., Any]:
    async def once(request: Any, context: Context) -> Any:
        try:
            return await behaviour(request, context)
        except Exception as error:
            await _abort(method, context, error)

    async def streaming(request: Any, context: Context) -> None:
        try:
            async with aclosing(behaviour(request, context)) as responses:
                async for response in responses:
                    await context.write(response)
        except Exception as error:
            await _abort(method, context, error)

    return streaming if inspect.isasyncgenfunction(behaviour) else once


async def _abort(method: str, context: Context, error: Exception) -> None:
    if isinstance(error, grpc.aio.BaseError) or context.cancelled():
        raise error
    if not (known := as_user_error(error)):
        log.exception("a call failed", extra={"operation": method})
        known = errors.Error(f"the server failed ({type(error).__name__}); its log has the details")
    trailers = [(errors.ERROR_KEY, type(known).__name__)]
    if isinstance(known, errors.RolledBack) and known.rollbacks is not None:
        trailers.append((errors.ROLLBACKS_KEY, str(known.rollbacks)))
    await context.abort(grpc.StatusCode[known.grpc_status], str(known)[:MAX_DETAILS], tuple(trailers))
