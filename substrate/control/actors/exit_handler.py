"""Records a command's exit, and applies `onStateLoss` after a rollback."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from scheduler import Event, NotFound, RamNotSaved, Scheduler, SchedulerError, State
from substrate.control.actors.events import Events
from substrate.control.streams.sessions import STATE_LOSS_EVENTS
from substrate.model import actor_status, specs
from substrate.net.session import Session
from substrate.proto.control_pb2 import ActorSpec
from substrate.system.background import Background

MAX_RETRY_SECONDS = 30
CLOSING_SECONDS = 0.5
START_POLL_SECONDS = 0.01


class ExitHandler:
    def __init__(self, scheduler: Scheduler, events: Events) -> None:
        self._scheduler, self._events = scheduler, events
        self._finishing: set[tuple[str, int]] = set()  # By incarnation: each has an exit of its own.
        self.background = Background()

    def on_event(self, event: Event) -> None:
        actor = event.actor
        may_have_lost_state = event.kind in STATE_LOSS_EVENTS and not actor.explicitly_suspended
        if may_have_lost_state and actor_status.is_stopped_by_loss(actor, ActorSpec.FromString(actor.spec)):
            self.background.start(self._stop(actor.id))

    async def _stop(self, actor_id: str) -> None:
        """Suspend the actor, so that the scheduler stops trying wakes that `Fleet.start` refuses."""
        with suppress(SchedulerError):
            actor = await self._scheduler.get_by_id(actor_id)
            if actor_status.is_stopped_by_loss(actor, ActorSpec.FromString(actor.spec)):
                await self._scheduler.suspend(actor_id)

    def on_exit(self, session: Session) -> None:
        if (run := (session.actor, session.incarnation)) not in self._finishing:
            self._finishing.add(run)
            finishing = self.background.start(self._finish(session))
            finishing.add_done_callback(lambda _: self._finishing.discard(run))

    async def _finish(self, session: Session) -> None:
        pause = 0.5
        while True:
            try:
                return await self._store_exit(session)
            except NotFound:
                return None
            except SchedulerError:
                await asyncio.sleep(pause)
                pause = min(2 * pause, MAX_RETRY_SECONDS)

    async def _store_exit(self, session: Session) -> None:
        """Save the actor, which commits its exit code with the snapshot, and park it if idle."""
        if session.streams:  # The command's own connections are about to close.
            await asyncio.sleep(CLOSING_SECONDS)
        # Until a boot is recorded, the record has the exit code of the run before.
        while (actor := await self._scheduler.get_by_id(session.actor)).state is State.RESUMING:
            await asyncio.sleep(START_POLL_SECONDS)
        unprompted = specs.runs_unprompted(ActorSpec.FromString(actor.spec))
        if (
            not unprompted
            or actor_status.exit_code(actor) is not None
            or actor.incarnation != session.incarnation
        ):
            return
        try:
            if session.streams:  # Someone is at work in it, and must not be held up.
                await self._scheduler.checkpoint(actor.id, keep=False)
            else:
                await self._scheduler.suspend(actor.id, explicit=False)
        except RamNotSaved:  # The exit code is stored with its files all the same.
            if actor_status.exit_code(await self._scheduler.get_by_id(actor.id)) is None:
                raise
        actor = await self._scheduler.get_by_id(actor.id)
        if (code := actor_status.exit_code(actor)) is not None:
            self._events.event(Event("exited", actor, f"with code {code}"))
