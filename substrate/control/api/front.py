"""The gRPC server that a joined server keeps all its life. It serves streams, and passes the rest on."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2

from substrate import errors
from substrate.control.api.extension import ENTRY_POINTS
from substrate.control.api.interceptor import OPEN_SERVICES, CallInterceptor
from substrate.control.api.methods.base import StreamMethods
from substrate.control.api.passing_on import Interruption, LeaderCalls
from substrate.control.api.server import CONTROL, OPTIONS, SERVER_OPTIONS, methods_of
from substrate.control.auth.guard import Context
from substrate.system.background import Background

HEALTH_CHECK = "/grpc.health.v1.Health/Check"


class FrontApi(grpc.aio.ServerInterceptor):
    """While `reaches_workers` is false, it passes on every call."""

    def __init__(
        self,
        groups: Sequence[StreamMethods],
        interceptor: CallInterceptor,
        leader: LeaderCalls,
        reaches_workers: Callable[[], bool],
        is_healthy: Callable[[], bool],
    ) -> None:
        self._methods = {f"/{CONTROL.full_name}/{name}": each for name, each in methods_of(groups).items()}
        self._interceptor, self._leader = interceptor, leader
        self._reaches_workers, self._is_healthy = reaches_workers, is_healthy
        self._own: dict[str, Any] = {}
        self._passing: dict[str, Any] = {}
        self._calls: set[asyncio.Task[Any]] = set()
        self._watches = Interruption("the server is stopping")
        self._server = grpc.aio.server(interceptors=[self], options=OPTIONS + SERVER_OPTIONS)

    async def start(self, socket_path: Path) -> None:
        for point in entry_points(group=ENTRY_POINTS):
            point.load()  # So that the descriptors of its services are known.
        self._server.add_insecure_port(f"unix:{socket_path}")
        await self._server.start()

    async def drain(self, seconds: float) -> None:
        """Take no more calls, and give the open ones this long. A watch would never end, so it gets none."""
        self._watches.interrupt()
        stopping = Background().start(self._server.stop(seconds), awaited=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._calls:
                    await asyncio.wait(self._calls)
        await self._server.stop(0)  # Or gRPC would wait for idle clients to hang up.
        await stopping

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if call := asyncio.current_task():  # It goes on to run the handler.
            self._calls.add(call)
            call.add_done_callback(self._calls.discard)
        path = handler_call_details.method
        is_own = path == HEALTH_CHECK or (path in self._methods and self._reaches_workers())
        handlers = self._own if is_own else self._passing
        if path not in handlers:
            try:
                method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
            except KeyError:
                return None
            if path != f"/{method.containing_service.full_name}/{method.name}":
                return None
            shape = "_".join(
                "stream" if each else "unary" for each in (method.client_streaming, method.server_streaming)
            )
            make = getattr(grpc, f"{shape}_rpc_method_handler")
            if is_own:
                handlers[path] = make(
                    self._interceptor.wrap(path, shape, self._methods.get(path, self._check_health)),
                    message_factory.GetMessageClass(method.input_type).FromString,
                    message_factory.GetMessageClass(method.output_type).SerializeToString,
                )
            else:
                handlers[path] = make(self._passing_on(path, shape))
        return handlers[path]

    def _passing_on(self, path: str, shape: str) -> Callable[..., Any]:
        """The leader audits and counts the call."""
        interceptor = self._interceptor
        is_watch = path.rpartition("/")[2].startswith("Watch")

        async def call(request: Any, context: Context) -> bytes | None:
            try:
                if not path.startswith(OPEN_SERVICES):
                    interceptor.guard.caller_of(context)
                    interceptor.on_authenticated(context.peer())
                async with self._watches.covering() if is_watch else nullcontext():
                    return await self._leader.call(path, shape, request, context)
            except errors.Error as error:
                await interceptor.refuse(path, context, error)
                return None

        return call

    async def _check_health(
        self, request: health_pb2.HealthCheckRequest, context: Context
    ) -> health_pb2.HealthCheckResponse:
        try:
            descriptor_pool.Default().FindServiceByName(request.service or CONTROL.full_name)
        except KeyError:
            raise errors.NotFound("there is no such service") from None
        return health_pb2.HealthCheckResponse(status="SERVING" if self._is_healthy() else "NOT_SERVING")
