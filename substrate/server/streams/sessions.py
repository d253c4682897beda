"""The sessions of all actors that run or have streams open, and what their guests ask of us."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from scheduler import Activation, Scheduler
from substrate import errors
from substrate.background import Background
from substrate.failures import as_user_error
from substrate.guest.frames import ProtocolError
from substrate.server.streams.session import Session, Stream

log = logging.getLogger(__name__)

# Serves a stream that a guest opened. The request comes from the guest, so it may hold anything.
Service = Callable[[Session, Stream, dict[str, Any]], Awaitable[None]]


class Sessions:
    scheduler: Scheduler

    def __init__(self) -> None:
        self.services: dict[str, Service] = {}
        self.on_exit: Callable[[Session], None] = lambda _: None
        self.by_actor: dict[str, Session] = {}
        self._background = Background()

    def attach(self, activation: Activation, incarnation: int, transmit: Callable[[bytes], None]) -> Session:
        self.check_incarnation(
            activation.actor, incarnation, errors.ConnectionLost("the actor was restarted")
        )
        if activation.actor not in self.by_actor:
            self.by_actor[activation.actor] = Session(activation.actor, incarnation, self)
        session = self.by_actor[activation.actor]
        session.attach(activation, transmit)
        return session

    def find(self, activation: Activation) -> Session | None:
        session = self.by_actor.get(activation.actor)
        return session if session and session.activation == activation else None

    def park(self, session: Session) -> None:
        session.detach()
        self.wanted(session)

    def end(self, actor: str, failure: errors.Error) -> None:
        if session := self.by_actor.pop(actor, None):
            session.end(failure)

    def check_incarnation(self, actor: str, incarnation: int, failure: errors.Error) -> None:
        if (session := self.by_actor.get(actor)) and session.incarnation < incarnation:
            self.end(actor, failure)

    def receive(self, activation: Activation, data: bytes) -> None:
        if session := self.find(activation):
            self.scheduler.touch(activation.actor)
            try:
                session.receive(data)
            except ProtocolError as error:
                self.lose(activation, f"the guest broke the channel's protocol: {error}")

    def lose(self, activation: Activation, reason: str) -> None:
        if self.find(activation):
            self.end(activation.actor, errors.RolledBack(f"the actor is back at its last snapshot: {reason}"))
        self.scheduler.sandbox_lost(activation, reason)

    async def close(self) -> None:
        for actor in list(self.by_actor):
            self.end(actor, errors.ConnectionLost("the server is stopping"))
        await self._background.cancel()

    def opened(self, session: Session, stream: Stream, request: dict[str, Any]) -> None:
        if service := self.services.get(str(request.get("op"))):
            self._background.start(self._serve(service, session, stream, request))
        else:
            stream.reset("there is no such service")

    def noticed(self, session: Session, notice: dict[str, Any]) -> None:
        if "exit" in notice:
            self.on_exit(session)

    def wanted(self, session: Session) -> None:
        if session.has_news:
            self.scheduler.poke(session.actor)
        elif not session.streams and self.by_actor.get(session.actor) is session:
            del self.by_actor[session.actor]

    async def _serve(
        self, service: Service, session: Session, stream: Stream, request: dict[str, Any]
    ) -> None:
        try:
            await service(session, stream, request)
        except Exception as error:
            if not (known := as_user_error(error)):
                log.exception("a guest's stream failed", extra={"actor": session.actor})
            stream.reset(str(known or "the server failed"))
        finally:
            stream.reset("")
