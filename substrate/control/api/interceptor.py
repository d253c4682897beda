"""Wraps every gRPC method: checks the token, audits changes, maps errors to statuses, and records metrics."""

from __future__ import annotations

import asyncio
import inspect
import logging
import time
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import Message

from substrate import errors
from substrate.control.api.holding import Behaviour, holding
from substrate.control.auth.audit import AuditLog, is_change, subject_of
from substrate.control.auth.guard import Context, Guard
from substrate.control.metrics.operations import Operations
from substrate.model.error_mapping import as_user_error

log = logging.getLogger(__name__)

MAX_DETAILS = 1500  # Clients refuse large trailers, and a character can take nine bytes there.
# gRPC's own services need no token. They tell only that the server is up, and what the .proto files say.
OPEN_SERVICES = ("/grpc.health.", "/grpc.reflection.")

_CALL, _CALL_STREAM = "/Call", "/CallStream"
_SILENCE_SECONDS = 0.4  # Ends a stream of calls, within the time that a stopping server waits.
_SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


@dataclass
class CallInterceptor(grpc.aio.ServerInterceptor):
    """Authenticates every call. Each method still checks that the token covers its atespace."""

    guard: Guard
    audit: AuditLog
    operations: Operations
    on_authenticated: Callable[[str], None]  # Gets the peer of each call with a valid token.
    outage_cause: Callable[[], str]
    _wrapped: dict[str, Any] = field(default_factory=dict)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path = handler_call_details.method
        if path not in self._wrapped:
            if (handler := await continuation(handler_call_details)) is None:
                return None
            shape = shape_of(handler)
            self._wrapped[path] = getattr(grpc, f"{shape}_rpc_method_handler")(
                self.wrap(path, shape, getattr(handler, shape)),
                handler.request_deserializer,
                handler.response_serializer,
            )
        return self._wrapped[path]

    def wrap(self, path: str, shape: str, method: Callable[..., Any]) -> Behaviour:
        if path.endswith(_CALL_STREAM):  # Each request is checked and counted as a call of its own.
            return _for_each_request(self.wrap(path.replace(_CALL_STREAM, _CALL), "unary_unary", method))
        behaviour = _awaitable(method)
        if not path.startswith(OPEN_SERVICES):
            behaviour = self._authenticated(path.rpartition("/")[2], behaviour, shape.startswith("stream"))
        return self._with_status(path, behaviour, timed=shape == "unary_unary")

    def _authenticated(self, method: str, behaviour: Behaviour, streamed: bool) -> Behaviour:
        audited, wait = is_change(method), self.guard.wait_for_contact
        revocable = holding(behaviour, wait, streams_requests=streamed) if wait else behaviour

        async def call(request: Any, context: Context) -> Any:
            caller = self.guard.caller_of(context)  # First, so that no tokenless call floods the log.
            self.on_authenticated(context.peer())
            request, reply, outcome = _KeepingFirst(request) if streamed else request, None, "Cancelled"
            try:
                async with self.guard.until_revoked(caller):
                    serve = behaviour if caller.built_in else revocable
                    reply, outcome = await serve(request, context), "ok"
                return reply
            except Exception as error:
                outcome = type(as_user_error(error) or error).__name__
                raise
            finally:
                if audited:
                    self.audit.record(caller, method, request.first if streamed else request, reply, outcome)

        return call

    def _with_status(self, path: str, behaviour: Behaviour, *, timed: bool) -> Behaviour:
        name = path.rpartition(".")[2]
        succeeded = self.operations.calls.labels(name, "OK")
        seconds = self.operations.call_seconds.labels(name) if timed else None

        async def call(request: Any, context: Context) -> Any:
            began, outcome = time.perf_counter(), succeeded
            try:
                return await behaviour(request, context)
            except (asyncio.CancelledError, Exception) as error:
                if isinstance(error, asyncio.CancelledError | grpc.aio.BaseError) or context.cancelled():
                    outcome = self.operations.calls.labels(name, _code(context, error).name)
                    raise
                known = as_user_error(error) or _unexpected(path, request, error)
                outcome = self.operations.calls.labels(name, known.grpc_status)
                await self._abort(context, known)
            finally:
                outcome.inc()
                if seconds:
                    seconds.observe(time.perf_counter() - began)

        return call

    async def refuse(self, path: str, context: Context, error: errors.Error) -> None:
        """End a call that reached no method."""
        self.operations.calls.labels(path.rpartition(".")[2], error.grpc_status).inc()
        await self._abort(context, error)

    async def _abort(self, context: Context, error: errors.Error) -> None:
        if isinstance(error, errors.Unavailable) and (cause := self.outage_cause()):
            error = type(error)(f"{cause} ({error})")
        trailers = [(errors.ERROR_KEY, type(error).__name__)]
        if isinstance(error, errors.RolledBack) and error.rollbacks is not None:
            trailers.append((errors.ROLLBACKS_KEY, str(error.rollbacks)))
        await context.abort(grpc.StatusCode[error.grpc_status], str(error)[:MAX_DETAILS], tuple(trailers))


def shape_of(handler: Any) -> str:
    return next(shape for shape in _SHAPES if getattr(handler, shape))


class _KeepingFirst:
    def __init__(self, requests: AsyncIterable[Any]) -> None:
        self.first: Any = None
        self._requests = aiter(requests)

    def __aiter__(self) -> _KeepingFirst:
        return self

    async def __anext__(self) -> Any:
        request = await anext(self._requests)
        if self.first is None:
            self.first = request
        return request


def _awaitable(behaviour: Callable[..., Any]) -> Behaviour:
    async def streaming(request: Any, context: Context) -> None:
        async with aclosing(behaviour(request, context)) as responses:
            async for response in responses:
                await context.write(response)

    return streaming if inspect.isasyncgenfunction(behaviour) else behaviour


def _for_each_request(unary: Behaviour) -> Behaviour:
    async def serve(stream: AsyncIterable[Any], context: Context) -> None:
        requests = aiter(stream)
        request = await anext(requests, None)
        while request is not None:
            await context.write(await unary(request, context))
            try:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    request = await anext(requests, None)
            except TimeoutError:
                return

    return serve


def _unexpected(method: str, request: Any, error: BaseException) -> errors.Error:
    subject = subject_of(request) if isinstance(request, Message) else {}
    log.exception("a call failed", extra={"actor": "/".join(subject.values()), "operation": method})
    return errors.Error(f"the server failed ({type(error).__name__}); its log has the details")


def _code(context: Any, error: BaseException) -> grpc.StatusCode:
    if isinstance(code := context.code(), grpc.StatusCode):
        return code
    cancelled = isinstance(error, asyncio.CancelledError) or context.cancelled()
    return grpc.StatusCode.CANCELLED if cancelled else grpc.StatusCode.UNKNOWN
