"""Wakes an actor again, or tells its callers, when it is suspended during a command or a file transfer."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import scheduler
from scheduler import Actor, Event
from substrate import errors
from substrate.model.error_mapping import as_user_error
from substrate.net.session import Stream
from substrate.proxy.interfaces import ActorSource
from substrate.system.background import Background


@dataclass(eq=False)
class OpenCall:
    stream: Stream
    is_command: bool
    pinned: bool  # It keeps its actor in memory.
    keep_suspended: bool
    pinning: asyncio.Task[None] | None = None


class OpenCalls:
    """Tracks calls in progress. Each wakes its actor again, as if it arrived just after the suspend."""

    def __init__(self, scheduler: ActorSource) -> None:
        self._scheduler = scheduler
        self._by_actor: dict[str, set[OpenCall]] = {}
        self._background = Background()

    @contextmanager
    def track(self, actor_id: str, call: OpenCall) -> Iterator[None]:
        calls = self._by_actor.setdefault(actor_id, set())
        calls.add(call)
        try:
            yield
        finally:
            calls.remove(call)
            if not calls:
                del self._by_actor[actor_id]
            if call.pinning:
                call.pinning.cancel()

    def on_event(self, event: Event) -> None:
        if event.kind in ("suspended", "paused"):
            for call in list(self._by_actor.get(event.actor.id, ())):
                self._after_suspend(event.actor, call)

    def _after_suspend(self, actor: Actor, call: OpenCall) -> None:
        if call.pinning:
            call.pinning.cancel()
        if actor.explicitly_suspended and call.keep_suspended:
            if call.is_command:
                call.stream.notify(f"{actor.name} was suspended. This goes on after `ax resume {actor.name}`")
            else:
                call.stream.fail(errors.ConnectionLost(f"{actor.name} was suspended during the transfer"))
        elif call.pinned:
            call.pinning = self._background.start(self._pin_again(actor.id, call.stream))
        elif actor.explicitly_suspended:
            self._scheduler.wake_for_data(actor.id, request=True)

    async def _pin_again(self, actor_id: str, stream: Stream) -> None:
        try:
            # A shutdown ends the call, or is called off and wakes it.
            with suppress(scheduler.Unavailable, errors.Unavailable):
                async with self._scheduler.acquire(actor_id):
                    await stream.wait_for_reset()
        except (scheduler.SchedulerError, errors.Error) as error:
            stream.fail(as_user_error(error) or errors.Unavailable(str(error)))
