"""Finds actors, wakes them, and opens streams into them, on the leader or on a peer."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Protocol

import scheduler
from scheduler import ActivationId, Actor, Grant
from substrate import errors
from substrate.control.actors.open_calls import OpenCall, OpenCalls
from substrate.model import actor_status, specs
from substrate.model.error_mapping import as_user_error
from substrate.model.names import check_atespace, check_name
from substrate.net.session import Session, Stream
from substrate.proxy.interfaces import ActorSource, Connection
from substrate.proxy.outbound.connection import spec_of
from substrate.system.background import Background
from substrate.traces.recorder import Traces

# A new stream keeps its actor in memory this long. Parking costs more than waiting for a quick reply.
PIN_SECONDS = 2.0
TIERS = ("running", "frozen", "cached", "stored", "new")
ONLY_METHODS = (
    "is a Python object: it has no commands, ports or file transfers. Use its methods, with `.call`"
)


class Attacher(Protocol):
    async def session(self, activation_id: ActivationId, incarnation: int) -> Session: ...


class ActorStreams:
    def __init__(
        self, scheduler: ActorSource, attacher: Attacher, open_calls: OpenCalls, traces: Traces
    ) -> None:
        self.traces = traces
        self._scheduler, self._attacher, self._open_calls = scheduler, attacher, open_calls
        self._background = Background()
        self.calls_by_tier = dict.fromkeys(TIERS, 0)  # Where each call found its actor.

    async def find(self, atespace: str, name: str, id: str) -> Actor:
        atespace, name = check_atespace(atespace), check_name(name)
        with suppress(scheduler.NotFound):
            actor = await self._scheduler.get(atespace, name)
            if id in ("", actor.id):
                return actor
        raise errors.NotFound(f'actor "{name}" not found in atespace "{atespace}"')

    async def is_paused(self, actor: Actor) -> bool:
        """Whether the user wants it suspended."""
        return actor.explicitly_suspended

    @asynccontextmanager
    async def open(
        self,
        actor: Actor,
        request: Mapping[str, Any],
        *,
        pin: bool,
        seen_rollbacks: int | None = None,
        keep_suspended: bool = False,
    ) -> AsyncIterator[tuple[Stream, Grant]]:
        """Wake the actor and open a stream to its guest. `pin` keeps it in memory throughout."""
        if actor.kind == specs.PYTHON and request["op"] != "call":
            raise errors.InvalidArgument(f"actor {actor} {ONLY_METHODS}")
        async with AsyncExitStack() as acquired:
            grant = await acquired.enter_async_context(self._scheduler.acquire(actor.id))
            self.calls_by_tier[grant.tier] += 1
            if seen_rollbacks is not None and grant.rollbacks > seen_rollbacks:
                actor_status.require_seen(await self._scheduler.get_by_id(actor.id), seen_rollbacks)
            stream = (await self._attacher.session(grant.activation_id, grant.incarnation)).open(request)
            if "command" in request:
                self.traces.command_started(actor, request["id"], request["command"], request["cwd"])
            unpin = None if pin else asyncio.get_running_loop().call_later(PIN_SECONDS, self._unpin, acquired)
            try:
                # A connection wakes its actor with its next request, and a save waits for a Python call.
                if request["op"] in ("connect", "call"):
                    yield stream, grant
                else:
                    call = OpenCall(stream, request["op"] in ("exec", "exec_as"), pin, keep_suspended)
                    with self._open_calls.track(actor.id, call):
                        yield stream, grant
            except errors.RolledBack as error:
                error.rollbacks = grant.rollbacks + 1
                raise
            finally:
                if unpin:
                    unpin.cancel()
                stream.reset("")

    def _unpin(self, acquired: AsyncExitStack) -> None:
        self._background.start(acquired.pop_all().aclose())

    @asynccontextmanager
    async def connect(
        self, atespace: str, name: str, port: int = 0, seen_rollbacks: int | None = None, id: str = ""
    ) -> AsyncIterator[Connection]:
        try:
            actor = await self.find(atespace, name, id)
            request = connect_request(actor, port)
            async with self.open(actor, request, pin=False, seen_rollbacks=seen_rollbacks) as (stream, grant):
                yield Connection(stream, grant.tier, grant.rollbacks)
        except scheduler.SchedulerError as error:
            raise as_user_error(error) or error from None

    async def mark_reached(self, actor_id: str) -> None:
        """Record that the actor has had effects outside. Call it before it sends to anything but a model."""
        actor = await self._scheduler.get_by_id(actor_id)
        # A save may begin during the write.
        while not actor_status.reached(actor).items() <= actor.annotations.items():
            actor = await self._scheduler.update(actor_id, annotations=actor_status.reached(actor))


def connect_request(actor: Actor, port: int) -> dict[str, Any]:
    specs.check_port(port)
    if actor.kind == specs.PYTHON:
        raise errors.InvalidArgument(f"actor {actor} {ONLY_METHODS}")
    if not (port := port or spec_of(actor.spec).port):
        raise errors.InvalidArgument(f"actor {actor} has no port: give it one, or name one in the request")
    return {"op": "connect", "port": port}
