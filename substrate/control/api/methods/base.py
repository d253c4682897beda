"""The base classes of the Control API's method groups: access checks, and streams into actors."""

from __future__ import annotations

from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from scheduler import Actor, Scheduler
from substrate import errors
from substrate.control.actors.actors import Actors
from substrate.control.actors.streams import ActorStreams
from substrate.control.auth.guard import Context as Context
from substrate.control.auth.guard import Guard
from substrate.control.auth.tenancy import WHOLE_CLUSTER
from substrate.model.names import check_atespace
from substrate.net.session import Stream
from substrate.proto import control_pb2 as pb
from substrate.proxy.interfaces import ActorSource
from substrate.system.background import Background

Message = TypeVar("Message")
_feeders = Background()


@dataclass
class StreamMethods:
    """Methods that only open streams into actors, and so work on any server."""

    guard: Guard
    actors: ActorStreams
    scheduler: ActorSource

    def require_administrator(self, context: Context) -> None:
        self.guard.caller_of(context).require_atespace(WHOLE_CLUSTER)

    def allowed_atespace(self, context: Context, atespace: str) -> str:
        self.guard.caller_of(context).require_atespace(atespace := check_atespace(atespace))
        return atespace

    def allowed_scope(self, context: Context, atespace: str) -> str | None:
        """The atespace that a list covers, or None for "*", which means all of them."""
        if atespace != WHOLE_CLUSTER:
            return self.allowed_atespace(context, atespace)
        self.require_administrator(context)
        return None

    async def allowed_actor(self, context: Context, ref: pb.Ref) -> Actor:
        self.allowed_atespace(context, ref.atespace)
        return await self.actors.find(ref.atespace, ref.name, ref.id)

    @asynccontextmanager
    async def stream_into(
        self, context: Context, actor: Actor, ref: pb.Ref, request: Mapping[str, Any], *, pin: bool
    ) -> AsyncIterator[Stream]:
        if ref.unless_suspended and await self.actors.is_paused(actor):
            raise errors.Suspended(f"actor {actor} is suspended")
        async with self.actors.open(
            actor, request, pin=pin, seen_rollbacks=seen_rollbacks(ref), keep_suspended=ref.keep_suspended
        ) as (stream, grant):
            context.set_trailing_metadata(((errors.ROLLBACKS_KEY, str(grant.rollbacks)),))
            yield stream


@dataclass
class Methods(StreamMethods):
    """Methods that only the leader serves."""

    actors: Actors
    scheduler: Scheduler


def seen_rollbacks(ref: pb.Ref) -> int | None:
    return ref.rollbacks if ref.HasField("rollbacks") else None


async def first_of(messages: AsyncIterator[Message]) -> Message:
    async for message in messages:
        return message
    raise errors.InvalidArgument("the call sent no message")


@contextmanager
def feeding(stream: Stream, work: Coroutine[Any, Any, None]) -> Iterator[None]:
    """Write to a stream while the body reads it. If the writer fails, the reader gets its error."""

    async def feed() -> None:
        try:
            await work
        except errors.Error as error:
            stream.fail(error)

    task = _feeders.start(feed())
    task.add_done_callback(lambda _: work.close())  # In case it never started.
    try:
        yield
    finally:
        task.cancel()
