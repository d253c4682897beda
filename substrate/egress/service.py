"""Serves the streams that guests open towards the outside."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

import msgspec

import scheduler
from scheduler import Actor, Event, Scheduler
from substrate.background import Background
from substrate.egress import repositories, rules
from substrate.egress.access import GIT_PREFIX
from substrate.egress.dialer import Dialer
from substrate.egress.ledger import Ledger
from substrate.egress.models.proxy import Models, account_of
from substrate.egress.rules import Refused
from substrate.egress.tunnel import Tunnel
from substrate.egress.visit import Visit, spec_of
from substrate.errors import Error, InvalidArgument
from substrate.proto.control_pb2 import Usage
from substrate.router.http1 import Http1Caller, send_error
from substrate.server.events import Events
from substrate.server.records.secrets import Secrets
from substrate.server.streams.session import Session, Stream
from substrate.server.streams.sessions import Service


class Destination(msgspec.Struct):
    host: str
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 0

    @classmethod
    def of(cls, request: dict[str, Any]) -> Destination:
        with suppress(msgspec.ValidationError):
            destination = msgspec.convert(request, cls)
            if rules.is_name(destination.host) or (
                "%" not in destination.host and rules.as_address(destination.host)
            ):
                return destination
        raise InvalidArgument("that is not a host and a port")


class Egress:
    def __init__(
        self,
        scheduler: Scheduler,
        events: Events,
        mark_reached: Callable[[str], Awaitable[None]],
        secrets: Secrets,
        ledger: Ledger,
        dialer: Dialer,
    ) -> None:
        self._scheduler, self._events, self._mark_reached = scheduler, events, mark_reached
        self.ledger, self._dialer = ledger, dialer
        self._models = Models(dialer, secrets, ledger)
        self._repositories = repositories.Repositories(dialer, secrets)
        self._tunnels: defaultdict[str, set[Tunnel]] = defaultdict(set)
        self._background = Background()
        # For metrics. The last two count from this server's start.
        self.held_connections = 0
        self.refusals = 0
        self.tokens = self._models.tokens
        self.services: dict[str, Service] = {
            "lookup": self._service(self._look_up),
            "dial": self._service(self._dial),
            "credentials": self._service(self._add_credential),
        }
        self._started = asyncio.Event()
        events.listeners.append(self._on_event)
        ledger.on_stored = self._on_stored

    async def start(self) -> None:
        """Requires that this server leads."""
        await self.ledger.load()
        self._started.set()
        self._background.start(self.ledger.keep_saving())
        self._background.start(self._forget_deleted())

    async def stop(self) -> None:
        await self._background.cancel()
        await self.ledger.save()

    def apply(self, actor: Actor) -> None:
        """Put an edit of its access in force: connections that the rules no longer allow are reset."""
        allowed = rules.parse_rules(spec_of(actor.spec).access.egress)
        for tunnel in tuple(self._tunnels.get(actor.id, ())):
            try:
                tunnel.require_allowed(allowed)
            except Refused as refused:
                tunnel.reset(str(refused))
        self._share_budget(actor)

    def _service(self, serve: Callable[[Visit, dict[str, Any]], Awaitable[None]]) -> Service:
        async def service(session: Session, stream: Stream, request: dict[str, Any]) -> None:
            await self._started.wait()
            self.held_connections += 1
            try:
                await serve(Visit(self._scheduler, self._mark_reached, session, stream), request)
            except Refused as refused:
                self._count(session.actor, refused)
                raise
            finally:
                self.held_connections -= 1

        return service

    async def _look_up(self, visit: Visit, request: dict[str, Any]) -> None:
        """Answers from the rules alone. The name is resolved only when the actor connects."""
        allowed, ports = await self._rules(visit), []
        try:
            ports = rules.open_ports(allowed, Destination.of(request).host)
        except Refused as refused:
            self._count(visit.session.actor, refused)
        except InvalidArgument:
            pass
        await visit.stream.write(msgspec.json.encode({"ports": ports}))
        visit.stream.write_eof()
        await visit.stream.read()

    async def _dial(self, visit: Visit, request: dict[str, Any]) -> None:
        wanted, actor = Destination.of(request), visit.session.actor
        visit.require_current()
        outbound = await self._dialer.open(await self._rules(visit), wanted.host, wanted.port)
        tunnel = Tunnel(visit, wanted.host, wanted.port, outbound)
        self._tunnels[actor].add(tunnel)
        try:
            tunnel.require_allowed(await self._rules(visit))  # They may have changed while we connected.
            await tunnel.run()
        finally:
            outbound.writer.transport.abort()
            self._tunnels[actor].discard(tunnel)
            if not self._tunnels[actor]:
                del self._tunnels[actor]

    async def _add_credential(self, visit: Visit, _: dict[str, Any]) -> None:
        """One request to a connection, so that an actor holds none between its calls."""
        caller = Http1Caller(visit.stream)
        try:
            if await caller.read_request():
                if caller.request.target.startswith(GIT_PREFIX.encode()):
                    await visit.unless_reset(self._repositories.fetch(visit, caller))
                else:
                    await self._models.call(visit, caller)
        except Error as error:
            if not caller.replying:
                await send_error(caller, error)
            if not caller.replied:
                raise
            if isinstance(error, Refused):
                self._count(visit.session.actor, error)
        visit.stream.write_eof()
        while await visit.stream.read():  # A reset could overtake the reply.
            pass

    async def _rules(self, visit: Visit) -> list[rules.Rule]:
        return rules.parse_rules(spec_of((await visit.actor()).spec).access.egress)

    def _count(self, actor: str, refused: Refused) -> None:
        self.refusals += 1
        self.ledger.count_refusal(actor, refused)

    def _share_budget(self, actor: Actor) -> None:
        """A fork holds the account from its birth: it may first call after the others are gone."""
        if spec_of(actor.spec).access.max_tokens:
            self.ledger.join(actor.id, account_of(actor))

    def _on_event(self, event: Event) -> None:
        if event.kind == "created":
            self._share_budget(event.actor)
        elif event.kind == "deleted":
            self.ledger.forget(event.actor.id)

    def _on_stored(self, actor: str) -> None:
        if self.ledger.usage(actor) != Usage():  # Joining an account is no news.
            self._background.start(self._announce(actor))

    async def _announce(self, actor_id: str) -> None:
        if actor := await self._find(actor_id):
            self._events.event(Event("usage", actor))

    async def _forget_deleted(self) -> None:
        """A server can die between deleting an actor and deleting its usage."""
        for actor in list(self.ledger.records):
            await self._find(actor)

    async def _find(self, actor: str) -> Actor | None:
        try:
            return await self._scheduler.get_by_id(actor)
        except scheduler.NotFound:
            self.ledger.forget(actor)
        except scheduler.SchedulerError:
            pass
        return None
