"""The methods of Python actors. Pickles pass through here as bytes, and are never opened."""

from __future__ import annotations

import asyncio
import weakref
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

import scheduler
from scheduler import Actor, Grant, NewActor
from substrate import errors
from substrate.client.calls import MAX_VALUE_BYTES
from substrate.control.actors.templates import make_up_name, new_actor
from substrate.control.api.methods.base import Context, Methods, StreamMethods, seen_rollbacks
from substrate.control.api.methods.views import show_actor
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.python_calls import PythonCalls
from substrate.model import actor_status, specs
from substrate.model.names import check_name
from substrate.net.session import Stream
from substrate.proto import control_pb2 as pb
from substrate.proxy.outbound.connection import spec_of
from substrate.system.background import Background
from substrate.worker.sandbox.python.guest.actor import MAX_TRACEBACK, RAISED
from substrate.worker.sandbox.python.guest.channel import BEGUN

# A method that is still running this long after it was interrupted ends with its process.
INTERRUPT_SECONDS = 3
MAX_METHOD_LENGTH = 1000


@dataclass
class CallMethods(StreamMethods):
    """A server sends an actor one call at a time. Its guest puts those of several servers in order."""

    sessions: Sessions
    python_calls: PythonCalls
    _locks: weakref.WeakValueDictionary[str, asyncio.Lock] = field(
        default_factory=weakref.WeakValueDictionary
    )
    _background: Background = field(default_factory=Background)

    async def Call(self, request: pb.CallRequest, context: Context) -> pb.CallResult:
        actor = await self.allowed_actor(context, request.actor)
        if actor.kind != specs.PYTHON:
            raise errors.InvalidArgument(f"actor {actor} has no methods: it was not made by `spawn`")
        self.guard.caller_of(context).require_python_actors()  # Its arguments are a pickle.
        if not 0 < len(request.method) <= MAX_METHOD_LENGTH:
            raise errors.InvalidArgument(f"a method's name has 1 to {MAX_METHOD_LENGTH} characters")
        python = spec_of(actor.spec).python
        if request.interpreter != python.interpreter:
            raise errors.Incompatible(
                f"actor {actor} runs {python.interpreter}, and this client {request.interpreter[:40]}"
            )
        request.durable |= python.durable
        return await self.call(actor, request)

    CallStream = Call  # The interceptor calls it for each request.

    async def call(self, actor: Actor, request: pb.CallRequest) -> pb.CallResult:
        """Run a call after the actor's earlier ones. Once it has begun, it goes on if its caller leaves."""
        specs.check_seconds(request.timeout, "timeout")
        begun = asyncio.Event()
        running = self._background.start(self._run(actor, request, begun), awaited=True)
        try:
            return await asyncio.shield(running)
        finally:
            if not begun.is_set():
                running.cancel()

    async def _run(self, actor: Actor, request: pb.CallRequest, begun: asyncio.Event) -> pb.CallResult:
        seen = seen_rollbacks(request.actor)
        guest_request = {
            "op": "call",
            "method": request.method,
            "actor": {"id": actor.id, "atespace": actor.atespace, "name": actor.name},
            "seed": actor_status.seed(actor),
            "timeout": request.timeout,
            "limit": MAX_VALUE_BYTES,
        }
        async with (
            self._locks.setdefault(actor.id, asyncio.Lock()),
            self.actors.open(actor, guest_request, pin=True, seen_rollbacks=seen) as (stream, grant),
        ):
            begun.set()
            with self.python_calls.track(actor.id):
                result = await self._exchange(stream, grant, request)
            if request.durable and (request.method or not result.traceback):
                await self._store(actor, grant)
            return result

    async def _exchange(self, stream: Stream, grant: Grant, request: pb.CallRequest) -> pb.CallResult:
        await stream.write(request.arguments)
        stream.write_eof()
        reason = f"{request.method or 'its constructor'} did not stop when its {request.timeout:g} s were up"
        cancel_backstop, reply = None, bytearray()
        if request.timeout and not (reply := bytearray((await stream.read())[len(BEGUN) :])):
            cancel_backstop = stream.call_later(
                request.timeout + INTERRUPT_SECONDS, lambda: self.sessions.lose(grant.activation_id, reason)
            )
        try:
            while data := await stream.read():
                if cancel_backstop:
                    cancel_backstop()
                reply += data
                if len(reply) > MAX_VALUE_BYTES + 2 * MAX_TRACEBACK:
                    raise errors.InvalidArgument(f"{request.method} ran, but its answer is over the limit")
        finally:
            if cancel_backstop:
                cancel_backstop()
        return _result(reply)

    async def _store(self, actor: Actor, grant: Grant) -> None:
        try:
            await self.scheduler.checkpoint(actor.id, keep=False)
        finally:
            actor_status.require_seen(await self.scheduler.get_by_id(actor.id), grant.rollbacks)


@dataclass
class SpawnMethods(Methods):
    calls: CallMethods
    _background: Background = field(default_factory=Background)

    async def Spawn(self, request: pb.SpawnRequest, context: Context) -> pb.SpawnResponse:
        atespace = self.allowed_atespace(context, request.atespace)
        self.guard.caller_of(context).require_python_actors()
        self.calls.python_calls.require_enabled()
        creating = self._background.start(self.scheduler.create(_new_object(atespace, request)), awaited=True)
        constructor = pb.CallRequest(arguments=request.arguments, timeout=request.timeout, durable=True)
        built = False
        try:
            actor = await asyncio.shield(creating)
            result = await self.calls.call(actor, constructor)
            shown = show_actor(await self.scheduler.get_by_id(actor.id), self.scheduler)
            built = not result.traceback
            return pb.SpawnResponse(actor=shown, result=result)
        finally:
            if not built:
                await asyncio.shield(self._discard(creating))

    async def _discard(self, creating: asyncio.Task[Actor]) -> None:
        with suppress(scheduler.SchedulerError):
            await self.scheduler.delete((await creating).id)


def _result(reply: bytearray) -> pb.CallResult:
    if not reply.endswith(RAISED):
        return pb.CallResult(value=bytes(reply[:-1]))
    start = -5 - int.from_bytes(reply[-5:-1], "big")
    return pb.CallResult(value=bytes(reply[:start]), traceback=reply[start:-5].decode(errors="replace"))


def _new_object(atespace: str, request: pb.SpawnRequest) -> NewActor:
    spec = pb.ActorSpec(env=request.env, memory=request.memory, priority=request.priority)
    specs.normalize(spec)
    spec.sandbox_class = specs.PYTHON
    spec.python.CopyFrom(request.python)
    if spec.ByteSize() > specs.MAX_SPEC_BYTES:
        raise errors.InvalidArgument(
            "the class and the global variables that it uses are over the limit of 2 MiB: "
            "pass large data in `args`"
        )
    name = check_name(request.name or make_up_name("object"))
    seed = {actor_status.SEED: str(request.seed)} if request.HasField("seed") else {}
    return replace(new_actor(atespace, name, spec, request.labels, request.ttl, None), annotations=seed)
