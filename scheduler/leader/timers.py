"""Fires what falls due by the wall clock: expiries, alarms, scheduled wakes and timer wakes."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from scheduler import lifecycle
from scheduler.actor import Actor, State, Timer
from scheduler.errors import NotFound, SchedulerError, Unavailable
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership, log
from scheduler.leader.operations import Operations
from scheduler.leader.placer import Placer
from scheduler.leader.state import Entry, WakeReason
from scheduler.leader.wake import Waker
from scheduler.lifecycle import SetExpiry
from scheduler.placement.queue import TIMER_WAKE_SHARE

_AT_ONCE = 256  # Of each kind. The rest wait in Redis, not in memory.
_LEAST_PAUSE = 0.02
_HELD_WAKES = 1024  # With this many waiting for an atespace's quota, further ones wait in Redis.


class DueTimes:
    """A lower bound on each of Redis's timer indexes, so that an idle leader need not ask Redis."""

    def __init__(self) -> None:
        self.earliest = dict.fromkeys(Timer, -math.inf)
        self.changed = asyncio.Event()

    def on_vacancy(self) -> None:
        if self.earliest[Timer.TIMER_WAKE] < math.inf:
            self.changed.set()

    def on_write(self, actor: Actor) -> None:
        for timer, earliest in self.earliest.items() if actor.has_times else ():
            if (at := timer.of(actor)) is not None and at < earliest:
                self.earliest[timer] = at
                self.changed.set()


@dataclass(eq=False)
class Timers:
    _lead: Leadership
    _actors: ActorTable
    _placer: Placer
    _waker: Waker
    _operations: Operations
    _due: DueTimes
    late_timer_wakes: int = 0
    timer_wake_delay: float = 0.0
    _begun: dict[Timer, set[str]] = field(default_factory=lambda: {timer: set() for timer in Timer})
    _overdue_under_way: int = 0

    async def run(self) -> None:
        while True:
            self._due.changed.clear()
            with contextlib.suppress(Unavailable):
                await self._fire(Timer.EXPIRY, self._expire)
                if not self._waker.closed:
                    await self._fire(Timer.SCHEDULED_WAKE, self._scheduled_wake)
                    await self._start_timer_wakes()
            await asyncio.sleep(_LEAST_PAUSE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._lead.policy.poll_every):
                    await self._due.changed.wait()

    async def _first(self, timer: Timer, count: int) -> list[tuple[str, float]]:
        """The `count` earliest actors in a timer index, leaving out those already being handled."""
        begun, before = self._begun[timer], self._due.earliest[timer]
        self._due.earliest[timer] = math.inf  # Writes during the read lower it again.
        try:
            found = await self._lead.records.earliest(timer, count + len(begun))
        except Unavailable:
            self._due.earliest[timer] = min(self._due.earliest[timer], before)
            raise
        if found:
            self._due.earliest[timer] = min(self._due.earliest[timer], found[0][1])
        return [(id, at) for id, at in found if id not in begun][:count]

    def _begin(self, timer: Timer, id: str, act: Callable[[Entry], Coroutine[Any, Any, None]]) -> None:
        async def run() -> None:
            try:
                await act(await self._actors.entry(id))
            except (NotFound, Unavailable):
                pass
            except SchedulerError as error:
                log.warning("a timer failed: %s", error, extra={"actor": id, "operation": timer.value})
                await asyncio.sleep(self._lead.policy.timer_wake_interval)
            finally:
                self._begun[timer].discard(id)

        self._begun[timer].add(id)
        self._lead.spawn(run())

    async def _fire(self, timer: Timer, act: Callable[[Entry], Coroutine[Any, Any, None]]) -> None:
        room = _AT_ONCE - len(self._begun[timer])
        if room > 0 and self._due.earliest[timer] <= self._lead.wall():
            for id, at in await self._first(timer, room):
                if at <= self._lead.wall():
                    self._begin(timer, id, act)

    async def _expire(self, entry: Entry) -> None:
        async def act_if_due() -> None:
            async with entry.writing:  # Its time to live may be changing.
                at = entry.actor.expires_at
            if at is None or at > self._lead.wall():
                return
            if entry.actor.suspend_at_expiry:
                await self._operations.suspend(entry, explicit=True)
                await self._actors.apply(entry, SetExpiry(None, only_from=at))
            else:
                await self._operations.delete(entry, "expired")

        await self._actors.operate(entry, act_if_due())
        self._due.changed.set()

    async def _scheduled_wake(self, entry: Entry) -> None:
        if (at := Timer.SCHEDULED_WAKE.of(entry.actor)) is not None and at <= self._lead.wall():
            if self._placer.lacks_quota(entry):
                await self._leave_to_quota(entry, WakeReason.SCHEDULED)
            else:
                await self._follow(entry, self._waker.wake_in_background(entry, WakeReason.SCHEDULED))
            self._due.changed.set()

    async def _follow(self, entry: Entry, waking: asyncio.Task[None], timeout: float | None = None) -> bool:
        """Wait for a wake. Returns False as soon as it turns out to wait for its atespace's quota."""
        deadline = self._lead.now() + (timeout or math.inf)
        while not waking.done() and self._lead.now() < deadline:
            limited = self._placer.quotas.limiting(entry.actor.atespace)
            await asyncio.wait(
                [waking], timeout=_LEAST_PAUSE if limited else self._lead.policy.poll_every * 4
            )
            if not waking.done() and self._placer.lacks_quota(entry):
                await self._leave_to_quota(entry, WakeReason.NONE)
                return False
        return True

    async def _leave_to_quota(self, entry: Entry, wake_reason: WakeReason) -> None:
        """Queue the wake for its quota, and take it off the front of the index, which all atespaces share."""

        async def postpone() -> None:
            async with entry.lock:
                if entry.actor.state is State.SUSPENDED and not entry.actor.explicitly_suspended:
                    await self._actors.apply(entry, lifecycle.Postpone(self._lead.policy.timer_wake_interval))

        held = self._placer.quotas.allowances[entry.actor.atespace].held
        if entry.waking is None and len(held) < _HELD_WAKES:
            self._waker.wake_in_background(entry, wake_reason)
        await self._actors.operate(entry, postpone())

    def _share_left(self) -> int:
        return max(1, self._placer.occupancy.slots // TIMER_WAKE_SHARE) - self._overdue_under_way

    async def _start_timer_wakes(self) -> None:
        """Fill free memory, and otherwise wake overdue actors, up to their share of the slots."""
        overdue_from = self._lead.wall() - self._lead.policy.timer_wake_interval
        earliest = self._due.earliest[Timer.TIMER_WAKE]
        if earliest == math.inf:
            self.timer_wake_delay = 0.0
            return
        free = 0 if self._placer.queue else self._placer.occupancy.totals().background_starts
        share = self._share_left()
        if free > 0 or (share > 0 and earliest <= overdue_from):
            for id, since in await self._first(Timer.TIMER_WAKE, max(free, share)):
                if free > 0 or since <= overdue_from:
                    self._begin(Timer.TIMER_WAKE, id, self._timer_wake)
        earliest = self._due.earliest[Timer.TIMER_WAKE]
        self.timer_wake_delay = max(0.0, overdue_from - earliest) if math.isfinite(earliest) else 0.0

    async def _timer_wake(self, entry: Entry) -> None:
        policy, since = self._lead.policy, Timer.TIMER_WAKE.of(entry.actor)
        if since is None:
            return
        if self._placer.lacks_quota(entry):
            await self._leave_to_quota(entry, WakeReason.TIMER_WAKE)
        elif entry.waking is not None:
            await self._follow(entry, entry.waking)
        elif (placed := self._placer.take_free(entry)) is not None:
            await self._waker.wake_in_background(entry, WakeReason.TIMER_WAKE, placed)
        elif self._lead.wall() - since < policy.timer_wake_interval:
            await asyncio.sleep(1.0)  # No free room suits it. Let the next in line try.
        elif self._share_left() > 0:
            self._overdue_under_way += 1
            try:
                # One that finds no room stays queued, and leaves its share to the others.
                waking = self._waker.wake_in_background(entry, WakeReason.TIMER_WAKE)
                if await self._follow(entry, waking, policy.timer_wake_interval):
                    self.late_timer_wakes += self._lead.wall() - since > 1.25 * policy.timer_wake_interval
                    await asyncio.sleep(policy.min_residency)
            finally:
                self._overdue_under_way -= 1
        else:
            return
        self._due.changed.set()
