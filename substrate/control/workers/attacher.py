"""Attaches a session to each running actor that lacks one, as after a change of leader or a broken link."""

from __future__ import annotations

import asyncio

from scheduler import ActivationId, NotFound, Scheduler, SchedulerError, State, Unreachable
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.links import RECONCILE_SECONDS, WorkerLinks
from substrate.errors import Error, Unavailable
from substrate.net.session import Session
from substrate.system.background import Background


class SessionAttacher:
    def __init__(self, scheduler: Scheduler, sessions: Sessions, links: WorkerLinks) -> None:
        self._scheduler, self._sessions, self._links = scheduler, sessions, links

    async def session(self, activation_id: ActivationId, incarnation: int) -> Session:
        """The session of a running actor, attached first if need be."""
        if session := self._sessions.find(activation_id):
            return session
        try:
            link = await self._links.get(activation_id.worker)
        except Unreachable as error:
            raise Unavailable(str(error)) from None
        actor = await self._scheduler.get_by_id(activation_id.actor)
        if not self._scheduler.is_current(activation_id) or actor.state is not State.RUNNING:
            raise Unavailable("the actor's sandbox has just ended; try again")
        return self._sessions.find(activation_id) or self._sessions.attach(
            activation_id, incarnation, link.transmitter(activation_id)
        )

    async def run(self) -> None:
        """Attach without waiting for a caller, so that guests can open streams and report exits."""
        background, unattached = Background(), self._sessions.unattached
        unattached.update(each.id for view in self._scheduler.workers() for each in view.residents)
        try:
            while True:
                for actor_id in unattached:
                    background.start(self._attach(actor_id))
                unattached.clear()
                await asyncio.sleep(RECONCILE_SECONDS)
        finally:
            await background.cancel()

    async def _attach(self, actor_id: str) -> None:
        """Attach it, or leave it for the next round unless it has left its worker."""
        try:
            actor = await self._scheduler.get_by_id(actor_id)
            if not actor.worker or self._sessions.is_attached(actor_id):
                return
            if actor.state is State.RUNNING:
                await self.session(ActivationId(actor.worker, actor.id, actor.epoch), actor.incarnation)
                return
        except NotFound:
            return
        except (SchedulerError, Error):
            pass
        self._sessions.unattached.add(actor_id)
