"""Helpers for calling the Control API, and the labels that mark an actor as a Task's or a Workspace's."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import grpc

from substrate.client.endpoint import translate
from substrate.errors import NotFound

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


@contextmanager
def ending(stream: Any) -> Iterator[None]:
    """End a streaming call with the block, and raise its failure as a `substrate.Error`."""
    try:
        yield
    except grpc.RpcError as error:
        raise translate(error) from None
    finally:
        stream.cancel()


async def if_found(pending: Awaitable[T]) -> T | None:
    try:
        return await call(pending)
    except NotFound:
        return None
