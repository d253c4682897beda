"""The egress service: answers guests' name look-ups, TCP dials and requests that need a credential."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec

from scheduler import Actor
from substrate.errors import Error, InvalidArgument
from substrate.model import egress_rules
from substrate.model.access import GIT_PREFIX
from substrate.model.egress_rules import Refused
from substrate.net.session import Service, Session, Stream
from substrate.net.sockets import SocketStream, splice
from substrate.proxy.guests import GuestHandlers
from substrate.proxy.http.error_replies import send_error
from substrate.proxy.http.http1 import Http1Caller
from substrate.proxy.interfaces import ActorSource
from substrate.proxy.outbound import repositories
from substrate.proxy.outbound.budgets import CallLedger
from substrate.proxy.outbound.connection import OutboundConnection, spec_of
from substrate.proxy.outbound.dialer import Dialer
from substrate.proxy.outbound.gate import Gate
from substrate.proxy.outbound.kept_calls import LOST_WITH_SERVER, KeptCalls
from substrate.proxy.outbound.models.calls import CallCut, CallStream, KeptCall
from substrate.proxy.outbound.models.proxy import Models
from substrate.proxy.outbound.tunnel import Tunnel
from substrate.proxy.outbound.waits import Waits
from substrate.storage.secrets import Secrets
from substrate.traces.recorder import Traces


class Destination(msgspec.Struct):
    host: str
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0

    @classmethod
    def of(cls, request: dict[str, Any]) -> Destination:
        with suppress(msgspec.ValidationError):
            destination = msgspec.convert(request, cls)
            host = destination.host
            if egress_rules.is_name(host) or ("%" not in host and egress_rules.as_address(host)):
                return destination
        raise InvalidArgument("that is not a host and a port")


class Egress:
    def __init__(
        self,
        scheduler: ActorSource,
        mark_reached: Callable[[str], Awaitable[None]],
        secrets: Secrets,
        ledger: CallLedger,
        dialer: Dialer,
        kept: KeptCalls,
        traces: Traces,
    ) -> None:
        self._traces = traces
        self._kept = kept
        self._scheduler, self._mark_reached = scheduler, mark_reached
        self.ledger, self.handlers, self.waits = ledger, GuestHandlers(), Waits(scheduler.expect_idle)
        self._gate = Gate(dialer, self.handlers, self.waits)
        self._models = Models(dialer, secrets, ledger, traces)
        self.calls = self._models.calls
        self._repositories = repositories.Repositories(dialer, secrets)
        self._tunnels: defaultdict[str, set[Tunnel]] = defaultdict(set)
        self.held_connections = 0  # For metrics.
        self.services: dict[str, Service] = {
            "lookup": self._service(self._look_up),
            "dial": self._service(self._dial),
            "credentials": self._service(partial(self._add_credential, KeptCall())),
        }
        self.waits.resumers["dial"] = lambda session, stream, kept: self.services["dial"](
            session, stream, kept.request
        )

    def resumer(self, call: KeptCall) -> Service:
        return self._service(partial(self._resume, call))

    async def stop(self) -> None:
        await self._gate.close()

    def apply(self, actor: Actor) -> None:
        """Enforce an actor's edited access: reset the connections that its rules no longer allow."""
        for tunnel in tuple(self._tunnels.get(actor.id, ())):
            try:
                self._recheck(actor, tunnel)
            except Refused as refused:
                tunnel.reset(str(refused))

    def _recheck(self, actor: Actor, tunnel: Tunnel) -> None:
        addresses = [tunnel.address] if tunnel.address else []
        self._gate.check(spec_of(actor.spec).access, tunnel.host, tunnel.port, tunnel.approved, addresses)

    def _service(self, serve: Callable[[OutboundConnection, dict[str, Any]], Awaitable[None]]) -> Service:
        async def service(session: Session, stream: Stream, request: dict[str, Any]) -> None:
            self.held_connections += 1
            try:
                await serve(OutboundConnection(self._scheduler, self._mark_reached, session, stream), request)
            except Refused as refused:
                self.ledger.count_refusal(session.actor, refused)
                raise
            finally:
                self.held_connections -= 1

        return service

    async def _look_up(self, connection: OutboundConnection, request: dict[str, Any]) -> None:
        """Answer a name look-up from the rules alone. The name is resolved only when the actor connects."""
        allowed, ports = await self._rules(connection), []
        try:
            ports = egress_rules.open_ports(allowed, Destination.of(request).host)
        except Refused as refused:
            self.ledger.count_refusal(connection.session.actor, refused)
            trace = await self._tracer(connection, host=request["host"])
            trace(event="refused", reason=str(refused))
        except InvalidArgument:
            pass
        await connection.stream.write(msgspec.json.encode({"ports": ports}))
        connection.stream.write_eof()
        await connection.stream.read()

    async def _dial(self, connection: OutboundConnection, request: dict[str, Any]) -> None:
        wanted, actor = Destination.of(request), connection.session.actor
        trace = await self._tracer(connection, host=wanted.host, port=wanted.port)
        try:
            outbound, approved = await self._gate.open(connection, wanted.host, wanted.port)
        except Error as error:
            trace(event="refused" if isinstance(error, Refused) else "failed", reason=str(error))
            raise
        trace(event="opened")
        began = time.monotonic()
        outside = SocketStream(outbound.reader, outbound.writer)
        tunnel = Tunnel(connection, wanted.host, wanted.port, outbound.address, approved)
        self._tunnels[actor].add(tunnel)
        try:
            # The rules may have changed while we connected.
            self._recheck(await connection.actor(), tunnel)
            await connection.unless_reset(splice(tunnel, outside))
            await outside.close()
        finally:
            seconds = round(time.monotonic() - began, 6)
            trace(event="closed", seconds=seconds, sent_bytes=tunnel.sent, received_bytes=tunnel.received)
            outside.reset("the connection was lost")
            self._tunnels[actor].discard(tunnel)
            if not self._tunnels[actor]:
                del self._tunnels[actor]

    async def _add_credential(
        self, kept: KeptCall, connection: OutboundConnection, _: dict[str, Any]
    ) -> None:
        """Serve one model or git request and close, so that no connection stays open between calls."""
        with self.calls.track(connection.session.actor, connection.stream, kept) as stream:
            if not stream.answered:
                await self._answer(connection, stream)
            await stream.finish()

    async def _answer(self, connection: OutboundConnection, stream: CallStream) -> None:
        caller = Http1Caller(stream)
        try:
            if await caller.read_request():
                if caller.request.target.startswith(GIT_PREFIX.encode()):
                    stream.untrack()
                    path = caller.request.target.decode().removeprefix(GIT_PREFIX)
                    (await self._tracer(connection))(event="git", path=path[:500])
                    await connection.unless_reset(self._repositories.fetch(connection, caller))
                else:
                    await self._models.call(connection, stream, caller)
        except Error as error:
            await send_error(caller, error)
            # A reset could overtake the error event that ends a cut reply.
            if not caller.replied and not isinstance(error, CallCut):
                raise
            if isinstance(error, Refused):
                self.ledger.count_refusal(connection.session.actor, error)

    async def _resume(self, kept: KeptCall, connection: OutboundConnection, request: dict[str, Any]) -> None:
        """Go on with a call that an earlier server kept."""
        if kept.request is not None:
            await self._kept.forget(connection.session.actor)
        try:
            await self._add_credential(kept, connection, request)
        finally:
            # The actor kept running, and sent something while no server listened.
            if connection.session.diverged and (kept.request is not None or kept.reply):
                self.ledger.count_cut(connection.session.actor, LOST_WITH_SERVER)

    async def _tracer(self, connection: OutboundConnection, **fields: object) -> Callable[..., None]:
        """A function that adds a line about this connection to its actor's trace."""
        return partial(self._traces.add, await connection.actor(), "connection", **fields)

    async def _rules(self, connection: OutboundConnection) -> list[egress_rules.Rule]:
        return egress_rules.parse_rules(spec_of((await connection.actor()).spec).access.egress)
