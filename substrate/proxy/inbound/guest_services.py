"""Sends calls of AX's guest services to the API's gRPC server, which checks the token and answers them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from scheduler import Actor, SchedulerError
from substrate.errors import NotFound, Unavailable
from substrate.model.error_mapping import as_user_error
from substrate.net.sockets import SocketStream
from substrate.proto import control_pb2 as pb
from substrate.proxy.http.messages import Caller, Request
from substrate.proxy.inbound.forward import forward
from substrate.proxy.inbound.routing import route_of
from substrate.proxy.interfaces import Connection

SERVICES = (b"/ateenv.v1alpha.ProcessService/", b"/ateenv.v1alpha.FileSystemService/")


@asynccontextmanager
async def local_api(grpc_socket: Path) -> AsyncIterator[SocketStream]:
    server = SocketStream(*await asyncio.open_unix_connection(grpc_socket))
    try:
        yield server
    finally:
        server.reset("the call is over")


@dataclass
class GuestServices:
    find: Callable[[str, str, str], Awaitable[Actor]]  # By atespace, name and id.
    connect: Callable[[], AbstractAsyncContextManager[SocketStream]]  # To the API. Raises OSError.
    is_beside_api: bool = True

    async def takes(self, request: Request, client: SocketStream) -> bool:
        """Whether it is such a call, to a port at which the actor runs no program of its own."""
        if not (request.grpc and request.target.startswith(SERVICES)):
            return False
        target, token = route_of(request)
        # `--no-auth` lets in only the programs on the server's own machine.
        if not (token or (client.is_local and self.is_beside_api)):
            return False
        try:
            spec = pb.ActorSpec.FromString((await self.find(target.atespace, target.name, target.id)).spec)
        except NotFound:
            return False
        except SchedulerError as error:
            raise as_user_error(error) or error from None
        return 0 < spec.metadata_port == (target.port or spec.port)

    async def forward(self, caller: Caller, client: SocketStream) -> None:
        if token := route_of(caller.request)[1]:
            others = [header for header in caller.request.headers if header[0].lower() != b"authorization"]
            caller.request.headers = [*others, (b"authorization", f"Bearer {token}".encode())]
        async with AsyncExitStack() as connected:
            try:
                server = await connected.enter_async_context(self.connect())
            except OSError:
                raise Unavailable("the API is not being served") from None
            await forward(caller, client, Connection(server, "running", 0), None)
