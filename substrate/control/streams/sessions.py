"""The session of each actor that runs or has streams open. Serves the streams that guests open."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from scheduler import ActivationId, Event
from scheduler.policy import backoff
from substrate import errors
from substrate.guest import frames
from substrate.guest.frames import ProtocolError
from substrate.model import limits
from substrate.model.error_mapping import as_user_error
from substrate.net.session import Service, Session, SessionState, Stream
from substrate.protocol.messages import Streams
from substrate.proxy.interfaces import ActorSource
from substrate.system.background import Background

log = logging.getLogger(__name__)

STATE_LOSS_EVENTS = ("rolled-back", "rebooted", "wake-failed")
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 16.0

Services = Callable[[], Mapping[str, Service]]  # By the `op` of the request that opens a stream.


@dataclass
class WakeBackoff:
    """How long data may wait for a parked actor, so that a reply that trickles in costs few wakes."""

    wakes: int = 0  # Those that data has caused since the actor last sent anything.
    woken_at: float = 0.0

    def next_wake(self, now: float) -> float:
        """Seconds until the next wake: none at first, then more each time. A long silence resets it."""
        if now - self.woken_at > 2 * LONGEST_PAUSE:
            self.wakes = 0
        pause = backoff(self.wakes - 1, FIRST_PAUSE, LONGEST_PAUSE) if self.wakes else 0
        self.wakes, self.woken_at = self.wakes + 1, now + pause
        return pause


class Sessions:
    def __init__(
        self, scheduler: ActorSource, on_exit: Callable[[Session], None], services: Services = dict
    ) -> None:
        """`on_exit` is called when a guest reports that its actor's command has ended."""
        self._scheduler, self._on_exit, self._services = scheduler, on_exit, services
        self.by_actor: dict[str, Session] = {}
        self.unattached: set[str] = set()  # Actors that may be running with no session attached.
        self._background = Background()
        self._backoffs: dict[str, WakeBackoff] = {}
        # For parked actors that data waits for. None once the timer has fired.
        self._wake_timers: dict[str, asyncio.TimerHandle | None] = {}

    def attach(
        self,
        activation_id: ActivationId,
        incarnation: int,
        transmit: Callable[[bytes], None],
        *,
        pipelined: bool = True,
    ) -> Session:
        self.check_incarnation(
            activation_id.actor, incarnation, errors.ConnectionLost("the actor was restarted")
        )
        if activation_id.actor not in self.by_actor:
            self.by_actor[activation_id.actor] = Session(activation_id.actor, incarnation, self)
        session = self.by_actor[activation_id.actor]
        self._cancel_wake(activation_id.actor)
        session.attach(activation_id, transmit, pipelined=pipelined)
        return session

    def restore(self, actor: str, state: SessionState, services: Mapping[int, Service]) -> bool:
        """Resume the streams that an earlier leader stored. False if the actor already has a session."""
        if actor in self.by_actor:
            return False
        session = self.by_actor[actor] = Session.restore(actor, state, self)
        for number, stream in session.streams.items():
            self._background.start(self._serve(services[number], session, stream, {"op": "restore"}))
        self.wanted(session)
        return True

    def find(self, activation_id: ActivationId) -> Session | None:
        session = self.by_actor.get(activation_id.actor)
        return session if session and session.activation_id == activation_id else None

    def is_attached(self, actor: str) -> bool:
        return actor in self.by_actor and self.by_actor[actor].activation_id is not None

    def open_streams(self, activation_id: ActivationId) -> Streams:
        session = self.by_actor.get(activation_id.actor)
        return session.open_streams if session else Streams.NONE

    def end_all_on(self, worker: str) -> list[str]:
        """End the sessions whose link to a worker was lost, and return their actors."""
        lost = [
            id
            for id, each in self.by_actor.items()
            if each.activation_id and each.activation_id.worker == worker
        ]
        for actor in lost:
            self.end(actor, errors.ConnectionLost("the link to the actor's worker was lost"))
        return lost

    def ask_for_wakes_again(self) -> None:
        """Repeat the wakes that data waits for, to a leader that may not have heard of them."""
        for session in self.by_actor.values():
            if not session.activation_id and session.has_news:
                self._wake(session)

    def park(self, session: Session) -> None:
        session.detach()
        self.wanted(session)

    def end(self, actor: str, failure: errors.Error) -> None:
        self._cancel_wake(actor)
        self._backoffs.pop(actor, None)
        if session := self.by_actor.pop(actor, None):
            if session.activation_id:
                self.unattached.add(actor)
            session.end(failure)

    def check_incarnation(self, actor: str, incarnation: int, failure: errors.Error) -> None:
        if (session := self.by_actor.get(actor)) and session.incarnation < incarnation:
            self.end(actor, failure)

    def on_event(self, event: Event) -> None:
        """End the session of an actor that was deleted, or that lost the state behind its streams."""
        actor = event.actor
        if event.kind == "deleted":
            self.end(actor.id, errors.ConnectionLost(f"actor {actor} was deleted"))
            self.unattached.discard(actor.id)
        elif event.kind == "woke" and not self.is_attached(actor.id):
            self.unattached.add(actor.id)  # The answer to its start was lost.
        elif event.kind == "suspended" and actor.id in self.by_actor and not self.is_attached(actor.id):
            if self._wake_timers.get(actor.id) is None:  # It came and went before a peer could attach.
                self._cancel_wake(actor.id)
                self.wanted(self.by_actor[actor.id])
        elif event.kind in STATE_LOSS_EVENTS:
            failure = errors.ConnectionLost(f"actor {actor} was {event.kind}: {event.detail}")
            self.check_incarnation(actor.id, actor.incarnation, failure)

    def receive(self, activation_id: ActivationId, data: bytes) -> None:
        if session := self.find(activation_id):
            self._scheduler.touch(activation_id.actor)
            try:
                session.receive(data)
                if session.actor in self._backoffs and _contains_data(data):
                    del self._backoffs[session.actor]  # What comes next is an answer, not more of the same.
            except ProtocolError as error:
                self.lose(activation_id, f"the guest broke the channel's protocol: {error}")

    def roll_back(self, activation_id: ActivationId, reason: str) -> None:
        if self.find(activation_id):
            kind = limits.error_for(errors.RolledBack, reason)
            self.end(
                activation_id.actor, kind(f"the actor is back at its last snapshot: {reason}", reason=reason)
            )

    def lose(self, activation_id: ActivationId, reason: str) -> None:
        self.roll_back(activation_id, reason)
        self._scheduler.sandbox_lost(activation_id, reason)

    async def close(self) -> None:
        for actor in list(self.by_actor):
            self.end(actor, errors.ConnectionLost("the server is stopping"))
        await self._background.cancel()

    def opened(self, session: Session, stream: Stream, request: dict[str, Any]) -> None:
        if service := self._services().get(str(request.get("op"))):
            self._background.start(self._serve(service, session, stream, request))
        else:
            stream.reset("there is no such service")

    def noticed(self, session: Session, notice: dict[str, Any]) -> None:
        if "exit" in notice:
            self._on_exit(session)

    def wanted(self, session: Session) -> None:
        actor = session.actor
        if not session.has_news:
            if not session.streams and self.by_actor.get(actor) is session:
                del self.by_actor[actor]
                self._backoffs.pop(actor, None)
        elif not session.streams or any(map(_cannot_wait, session.streams.values())):
            self._wake(session)
        elif actor not in self._wake_timers:
            loop = asyncio.get_running_loop()
            pause = self._backoffs.setdefault(actor, WakeBackoff()).next_wake(loop.time())
            self._wake_timers[actor] = loop.call_later(pause, self._wake_on_timer, session)
        elif self._wake_timers[actor] is None and session.has_request:
            self._wake(session)  # An explicit suspend refused the first, but may not refuse this one.

    def _wake_on_timer(self, session: Session) -> None:
        self._wake_timers[session.actor] = None
        self._wake(session)

    def _wake(self, session: Session) -> None:
        self._scheduler.wake_for_data(session.actor, request=session.has_request)

    def _cancel_wake(self, actor: str) -> None:
        if timer := self._wake_timers.pop(actor, None):
            timer.cancel()

    async def _serve(
        self, service: Service, session: Session, stream: Stream, request: dict[str, Any]
    ) -> None:
        try:
            await service(session, stream, request)
        except Exception as error:
            if not (known := as_user_error(error)):
                log.exception(
                    "a guest's stream failed", extra={"actor": session.actor, "operation": request["op"]}
                )
            stream.reset(str(known or "the server failed"))
        finally:
            stream.reset("")


def _contains_data(data: bytes) -> bool:
    return any(kind == frames.DATA for kind, _, _ in frames.Decoder().feed(data))


def _cannot_wait(stream: Stream) -> bool:
    """Whether a later wake would gain nothing, because the stream has ended or its buffer is full."""
    return stream.flow.ended or stream.flow.error is not None or not stream.flow.can_put()
