"""A stream that a guest opened, and the fence that keeps a replaced activation from sending on it."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from scheduler import Actor
from substrate.errors import ConnectionLost
from substrate.net.session import Session, Stream
from substrate.proto.control_pb2 import ActorSpec
from substrate.proxy.interfaces import ActorSource


@functools.lru_cache(maxsize=256)
def spec_of(stored: bytes) -> ActorSpec:
    """Parse a stored spec. The result is cached and shared: do not change it."""
    return ActorSpec.FromString(stored)


@dataclass(frozen=True)
class OutboundConnection:
    scheduler: ActorSource
    mark_reached: Callable[[str], Awaitable[None]]
    session: Session
    stream: Stream

    async def actor(self) -> Actor:
        """Its record as it is now. A proxy that is cut off waits here, until it knows that again."""
        return await self.scheduler.get_by_id(self.session.actor)

    async def current_actor(self) -> Actor:
        """Raises if the activation was replaced. A parked actor passes: what it sent is in its snapshot."""
        actor, activation_id = await self.actor(), self.session.activation_id
        if self.stream.failure or (activation_id and not self.scheduler.is_current(activation_id)):
            raise ConnectionLost("this copy of the actor has been replaced")
        return actor

    async def before_send(self) -> None:
        """Check the fence and record outside effects. Call before sending to anything but a Model."""
        if spec_of((await self.current_actor()).spec).on_state_loss == "stop-if-reached":
            await self.mark_reached(self.session.actor)
            await self.current_actor()

    async def unless_reset(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`. If the guest's stream is reset first, cancel it and raise ConnectionLost."""
        working, reset = asyncio.create_task(work), asyncio.create_task(self.stream.wait_for_reset())
        try:
            await asyncio.wait([working, reset], return_when=asyncio.FIRST_COMPLETED)
        finally:
            reset.cancel()
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)
        if working.cancelled():
            raise ConnectionLost("the actor's end of the connection is gone")
        working.result()
