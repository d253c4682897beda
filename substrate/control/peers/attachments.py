"""Keeps a peer's sessions attached to actors as they are saved and moved, by what their workers say."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from weakref import WeakKeyDictionary

import scheduler
from scheduler import ActivationId, Actor, Busy, Event, Reason, State
from substrate import errors
from substrate.control.peers.records import RecordCache
from substrate.control.peers.worker_links import PeerLinks
from substrate.control.streams.sessions import Sessions
from substrate.control.workers.python_calls import PythonCalls
from substrate.net.link import Link
from substrate.net.session import Session
from substrate.protocol import messages
from substrate.system.background import Background
from substrate.system.tally import Tally

RETRY_SECONDS = 0.25
RECORD_SECONDS = 3  # How long a lost sandbox's streams wait for the leader to record the loss.


def running_as(actor: Actor) -> ActivationId | None:
    if actor.state is not State.RUNNING or not actor.worker:
        return None
    return ActivationId(actor.worker, actor.id, actor.epoch)


class Attachments:
    def __init__(
        self, records: RecordCache, links: PeerLinks, sessions: Sessions, python_calls: PythonCalls
    ) -> None:
        self._records, self._links, self._sessions, self._python_calls = (
            records,
            links,
            sessions,
            python_calls,
        )
        self.find = sessions.find
        self.frozen: set[str] = set()  # As their workers last said.
        self._pins: Tally[str] = Tally()
        self._closing: set[ActivationId] = set()  # A save waits for their Python calls to return.
        self._over: dict[str, int] = {}  # For an actor whose record may lag, the epoch that has ended.
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}
        self._lost: dict[str, tuple[ActivationId, str]] = {}  # With the reason.
        self._following: set[str] = set()
        # Set once the record is known to be as new as the session's last attaching or pause.
        self._record_checks: WeakKeyDictionary[Session, asyncio.Event] = WeakKeyDictionary()
        self.background = Background()

    def pinned(self, actor_id: str) -> AbstractContextManager[None]:
        """Refuse the actor's eviction meanwhile."""
        return self._pins.counting(actor_id)

    async def ready(self, activation_id: ActivationId, incarnation: int) -> bool:
        """Attach, and wait out any save. False if the activation is over. Raises Unavailable."""
        if not self._sessions.find(activation_id):
            self._attach(await self._links.get(activation_id.worker), activation_id, incarnation)
        while session := self._sessions.find(activation_id):
            if session.is_ready and activation_id not in self._closing:
                return True
            await self._next_change(activation_id.actor)
        return False

    async def session(self, activation_id: ActivationId, incarnation: int) -> Session:
        """The session with an activation that `ready` has just found there."""
        if session := self._sessions.find(activation_id):
            return session
        raise errors.Unavailable("the actor's sandbox has just ended; try again")

    async def wait_for_record(self, actor_id: str, catch_up: Callable[[], Awaitable[None]]) -> None:
        """Wait until our copy of the record shows every save that its worker has told us of."""
        while session := self._sessions.by_actor.get(actor_id):
            if (check := self._record_checks.setdefault(session, asyncio.Event())).is_set():
                return
            await catch_up()
            check.set()

    # From the leader

    def on_record(self, actor: Actor) -> None:
        if (lost := self._lost.get(actor.id)) and (actor.worker, actor.epoch) != (
            lost[0].worker,
            lost[0].epoch,
        ):
            self._roll_back(*lost)
        failure = errors.ConnectionLost(f"actor {actor} went back to an earlier state")
        if (session := self._sessions.by_actor.get(actor.id)) and session.incarnation < actor.incarnation:
            # The event that names the cause comes next, unless there was no link when it happened.
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._end_if_older, actor, failure)
        elif session and not session.activation_id:
            self._follow(actor.id)
        if not actor.worker or actor.epoch > self._over.get(actor.id, actor.epoch):
            self._over.pop(actor.id, None)

    def on_event(self, event: Event) -> None:
        if event.kind == "deleted":
            self._over.pop(event.actor.id, None)
        if not self._sessions.is_attached(event.actor.id):
            self._detached(event.actor.id)

    def _roll_back(self, activation_id: ActivationId, reason: str) -> None:
        if self._lost.get(activation_id.actor) == (activation_id, reason):
            del self._lost[activation_id.actor]
        self._sessions.roll_back(activation_id, reason)
        self._announce(activation_id.actor)

    def _end_if_older(self, actor: Actor, failure: errors.Error) -> None:
        self._sessions.check_incarnation(actor.id, actor.incarnation, failure)
        self._announce(actor.id)

    # From workers

    def on_message(self, link: Link, message: messages.ToPeer) -> None:
        id, sessions = message.activation_id, self._sessions
        session = sessions.find(id)
        match message:
            case messages.Frames(_, data) if session:
                was_ready = session.is_ready
                sessions.receive(id, data)
                if was_ready:
                    self.frozen.discard(id.actor)
                    return
            case messages.Invite(_, incarnation):
                self.background.start(self._accept(link, id, incarnation))
            case messages.Pause(_, reason):
                if session:
                    self._record_checks.pop(session, None)
                self._closing.add(id)
                self.background.start(self._pause(link, id, reason))
            case messages.Resume() if session:
                session.unpause()
            case messages.Frozen() if session:
                self.frozen.add(id.actor)
            case messages.Stalled(_, stalled) if session:
                session.set_stalled(stalled)
            case messages.Parked() if session:
                self._mark_over(id)
                sessions.park(session)
                self._follow(id.actor)
            case messages.Ended() if session:
                self._mark_over(id)
                sessions.end(id.actor, errors.ConnectionLost("the actor's sandbox was ended"))
            case messages.Lost(_, reason) if session:
                # Once the record shows it, since a caller whose stream ends will ask the leader why.
                self._mark_over(id)
                session.pause()
                self._lost[id.actor] = id, reason
                asyncio.get_running_loop().call_later(RECORD_SECONDS, self._roll_back, id, reason)
        self._announce(id.actor)

    def on_link_lost(self, worker_id: str) -> None:
        for actor_id in self._sessions.end_all_on(worker_id):
            self._detached(actor_id)

    async def _accept(self, link: Link, activation_id: ActivationId, incarnation: int) -> None:
        while not link.closed.is_set():
            try:
                if not self._records.peek(activation_id.actor):  # So that the leader tells us of its moves.
                    await self._records.get_by_id(activation_id.actor)
                self._attach(link, activation_id, incarnation)
                return
            except scheduler.NotFound:
                return
            except errors.Unavailable:
                await asyncio.sleep(RETRY_SECONDS)

    async def _pause(self, link: Link, activation_id: ActivationId, reason: Reason) -> None:
        refusal = ""
        try:
            if reason in (Reason.EVICT, Reason.IDLE) and activation_id.actor in self._pins:
                raise Busy("a call is in progress")
            await self._python_calls.wait_for_return(activation_id.actor)
            if session := self._sessions.find(activation_id):
                session.pause()
        except Busy as error:
            refusal = str(error)
        self._closing.discard(activation_id)
        link.send(messages.Paused(activation_id, refusal))
        self._announce(activation_id.actor)

    # Attaching

    def _attach(self, link: Link, activation_id: ActivationId, incarnation: int) -> None:
        """Do nothing for an activation that is over, or while an earlier one's last frames may yet come."""
        actor_id, sessions = activation_id.actor, self._sessions
        if activation_id.epoch <= self._over.get(actor_id, 0) or link.closed.is_set():
            return
        session = sessions.by_actor.get(actor_id)
        if session and session.incarnation > incarnation:
            return
        if session and session.activation_id and session.incarnation == incarnation:
            if session.activation_id.epoch < activation_id.epoch:
                self.background.start(self._attach_after(session, link, activation_id))
            return

        def transmit(data: bytes) -> None:
            link.send(messages.Frames(activation_id, data, sessions.open_streams(activation_id)))

        session = sessions.attach(activation_id, incarnation, transmit, pipelined=False)
        self._record_checks.pop(session, None)

    async def _attach_after(self, session: Session, link: Link, activation_id: ActivationId) -> None:
        while session.activation_id and session.activation_id.epoch < activation_id.epoch:
            await self._next_change(session.actor)
        self._attach(link, activation_id, session.incarnation)

    def _follow(self, actor_id: str) -> None:
        if actor_id not in self._following and self._wanted(actor_id):
            self._following.add(actor_id)
            self.background.start(self._reattach(actor_id))

    async def _reattach(self, actor_id: str) -> None:
        try:
            while wanted := self._wanted(actor_id):
                with suppress(errors.Unavailable):
                    self._attach(await self._links.get(wanted[0].worker), *wanted)
                if not self._sessions.is_attached(actor_id):
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._following.discard(actor_id)

    def _wanted(self, actor_id: str) -> tuple[ActivationId, int] | None:
        """The activation to which a session with open streams must follow its actor now."""
        session, actor = self._sessions.by_actor.get(actor_id), self._records.peek(actor_id)
        if not session or session.activation_id or not actor or not (running := running_as(actor)):
            return None
        return (running, actor.incarnation) if running.epoch > self._over.get(actor_id, 0) else None

    def _mark_over(self, activation_id: ActivationId) -> None:
        self.frozen.discard(activation_id.actor)
        if (actor := self._records.peek(activation_id.actor)) and actor.worker:
            self._over[actor.id] = activation_id.epoch

    def _detached(self, actor_id: str) -> None:
        self.frozen.discard(actor_id)
        self._announce(actor_id)

    async def _next_change(self, actor_id: str) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(actor_id, set()).add(waiter)
        await waiter

    def _announce(self, actor_id: str) -> None:
        for waiter in self._waiters.pop(actor_id, ()):
            if not waiter.done():
                waiter.set_result(None)
