"""How another package adds gRPC services to the server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import grpc
from prometheus_client import CollectorRegistry
from redis.asyncio import Redis

from substrate.control.auth.tenancy import Caller
from substrate.proxy.guests import GuestHandlers

if TYPE_CHECKING:
    from substrate.proto.control_pb2_grpc import ControlAsyncStub

ENTRY_POINTS = "ax_substrate.extensions"  # Each takes a `Context` and returns an `Extension`.


@dataclass(frozen=True)
class Context:
    redis: Redis
    control: ControlAsyncStub  # Acts as the administrator.
    # Checks that the call's token covers an atespace; "*" asks for all of them.
    authorize: Callable[[grpc.aio.ServicerContext[Any, Any], str], Awaitable[Caller]]
    home: Path
    # It outlasts the extension, which unregisters its metrics when it stops.
    registry: CollectorRegistry = field(default_factory=CollectorRegistry)
    # Adds a line to a Task's trace, with no I/O: see `Traces.add_to_task`.
    trace: Callable[..., None] = lambda *_, **__: None
    guests: GuestHandlers = field(default_factory=GuestHandlers)
    # Logs a change that no RPC asked for: the caller, the method, its subject and the outcome.
    audit: Callable[[str, str, dict[str, str], str], None] = lambda *_: None
    grpc_socket: Path = Path()  # Where the gRPC server itself listens.


class Extension(Protocol):
    def add_services(self, server: grpc.aio.Server) -> list[str]:
        """Returns the full names of the services added."""

    async def run(self) -> None:
        """Background work, cancelled when the server stops."""
