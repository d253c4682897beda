"""The gRPC server: Control, health, reflection, and whatever extensions add."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc
from redis.asyncio import Redis

from substrate.client.endpoint import MAX_MESSAGE_BYTES, WithMetadata, bearer
from substrate.control.api.extension import ENTRY_POINTS, Context, Extension
from substrate.control.api.interceptor import CallInterceptor
from substrate.control.api.local_calls import LocalChannel
from substrate.control.api.methods.base import StreamMethods
from substrate.control.auth.audit import AuditLog
from substrate.control.auth.guard import Guard
from substrate.control.metrics.operations import Operations
from substrate.model.settings import Settings
from substrate.proto import control_pb2, control_pb2_grpc
from substrate.proxy.guests import GuestHandlers
from substrate.storage.free_space import disk_problem
from substrate.system.background import Background

CONTROL = control_pb2.DESCRIPTOR.services_by_name["Control"]
STOP_GRACE_SECONDS = 0.5
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]
# grpcio drops calls when more than 1,000 have arrived and not yet been picked up.
SERVER_OPTIONS = [
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


class Handlers:
    """Stands in for a gRPC server while services are added to it, and keeps their handlers too."""

    def __init__(self, server: grpc.aio.Server, interceptor: CallInterceptor) -> None:
        self._server, self._interceptor = server, interceptor
        self._services: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    def add_generic_rpc_handlers(self, services: Sequence[Any]) -> None:
        self._services += services
        self._server.add_generic_rpc_handlers(services)

    async def find(self, path: str) -> Any:
        """The handler that the server would use, or None."""
        details: Any = SimpleNamespace(method=path)

        async def unwrapped(_: object) -> Any:
            return next(filter(None, (each.service(details) for each in self._services)), None)

        return await self._interceptor.intercept_service(unwrapped, details)


def methods_of(groups: Sequence[StreamMethods]) -> dict[str, Any]:
    names = CONTROL.methods_by_name
    return {name: getattr(group, name) for group in groups for name in dir(group) if name in names}


@asynccontextmanager
async def serving_api(
    groups: Sequence[StreamMethods],
    settings: Settings,
    guard: Guard,
    redis: Redis,
    operations: Operations,
    audit: AuditLog,
    socket_path: Path,
    on_authenticated: Callable[[str], None],
    trace: Callable[..., None],
    guests: GuestHandlers,
) -> AsyncIterator[Handlers]:
    """Serve on a Unix socket. Between them, `groups` have every method of Control."""
    home = Path(settings.home)

    def outage_cause() -> str:
        return "" if settings.redis else disk_problem(home / "redis")

    interceptors = [CallInterceptor(guard, audit, operations, on_authenticated, outage_cause)]
    handlers = Handlers(
        grpc.aio.server(interceptors=interceptors, options=OPTIONS + SERVER_OPTIONS), interceptors[0]
    )
    server = cast(grpc.aio.Server, handlers)
    server.add_insecure_port(f"unix:{socket_path}")
    servicer = SimpleNamespace(**methods_of(groups))
    control_pb2_grpc.add_ControlServicer_to_server(cast(Any, servicer), server)
    background = Background()
    async with grpc.aio.insecure_channel(f"unix:{socket_path}", OPTIONS) as channel:
        local: Any = LocalChannel(channel, servicer, interceptors[0])
        as_controller: Any = WithMetadata(local, bearer(guard.controllers_token))
        control: Any = control_pb2_grpc.ControlStub(as_controller)
        context = Context(
            redis,
            control,
            guard.authorize_call,
            home,
            registry=operations.registry,
            trace=trace,
            guests=guests,
            audit=audit.write,
            grpc_socket=socket_path,
        )
        extensions: list[Extension] = [point.load()(context) for point in entry_points(group=ENTRY_POINTS)]
        guests.loaded.set()
        services = [CONTROL.full_name]
        for extension in extensions:
            services += extension.add_services(server)
        checks = cast(Any, health).aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        for service in services:
            await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
        reflected = cast(Any, reflection).aio.ReflectionServicer(
            [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        )
        cast(Any, reflection_pb2_grpc).add_ServerReflectionServicer_to_server(reflected, server)
        await server.start()
        try:
            for extension in extensions:
                background.start(extension.run())
            yield handlers
        finally:
            await background.cancel()
            await server.stop(STOP_GRACE_SECONDS)
