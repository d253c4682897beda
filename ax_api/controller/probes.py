"""Questions that the controller puts to a Task's sandbox. Each wakes the actor."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from ax_api.resources.control import Control, if_found
from substrate.errors import StartFailed
from substrate.proto import control_pb2 as pb


async def runner_is_ready(control: Control, actor: pb.Ref) -> bool:
    """Ask the image's own runner."""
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
    """Whether the actor may have a file or folder at this path."""
    stream = control.ReadFile(pb.FileRequest(actor=actor, path=path, archive=True))
    try:
        return await if_found(stream.read()) is not None
    except StartFailed:  # Only the restart can wake it again.
        return True
    finally:
        stream.cancel()
