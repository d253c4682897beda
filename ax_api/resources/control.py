"""Helpers for calling the Control API, and the labels that mark an actor as a Task's or a Workspace's."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import grpc

from substrate.client.endpoint import translate
from substrate.errors import NotFound, StartFailed
from substrate.proto import control_pb2 as pb

if TYPE_CHECKING:
    from substrate.proto.control_pb2_grpc import ControlAsyncStub

Control: TypeAlias = "ControlAsyncStub"  # The class exists only in the type stubs.

ROLE_LABEL = "ax.io/role"  # "task", "workspace" or "resolver".
TASK_LABEL = "ax.io/task"
UID_LABEL = "ax.io/uid"
BOOT_LABEL = "ax.io/boot"

T = TypeVar("T")


def workspace_label(name: str) -> dict[str, str]:
    return {f"workspace.ax.io/{name}": "true"}


async def call(pending: Awaitable[T]) -> T:
    """Await a call, and raise its failure as a `substrate.Error`."""
    try:
        return await pending
    except grpc.RpcError as error:
        raise translate(error) from None


async def if_found(pending: Awaitable[T]) -> T | None:
    try:
        return await call(pending)
    except NotFound:
        return None


async def runner_is_ready(control: Control, actor: pb.Ref) -> bool:
    """Ask the image's own runner. This wakes the actor."""
    answered = asyncio.Event()

    async def request() -> AsyncIterator[pb.ConnectRequest]:
        yield pb.ConnectRequest(actor=actor, data=b"GET /readyz?check=workspace HTTP/1.0\r\n\r\n")
        await answered.wait()

    reply, stream = b"", control.Connect(request(), timeout=5)
    with suppress(grpc.RpcError):
        async for chunk in stream:
            reply += chunk.data
            if len(reply) >= len(b"HTTP/1.1 200"):
                break
    answered.set()
    stream.cancel()
    return reply[8:12] == b" 200"


async def may_exist(control: Control, actor: pb.Ref, path: str) -> bool:
    """Whether the actor may have a file or folder at this path. This wakes it."""
    stream = control.ReadFile(pb.FileRequest(actor=actor, path=path, archive=True))
    try:
        return await if_found(stream.read()) is not None
    except StartFailed:  # Only the restart can wake it again.
        return True
    finally:
        stream.cancel()
