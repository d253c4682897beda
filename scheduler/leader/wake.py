"""Decides whether an actor wakes (`Waker._needs_start`), then queues it for a worker and starts it.

One task does so for each actor, however many callers want it.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass, field

from scheduler import lifecycle
from scheduler.actor import State, Timer
from scheduler.errors import (
    Deposed,
    NoCapacity,
    NotFound,
    NoWorkerFits,
    QuotaExceeded,
    SchedulerError,
    Timeout,
    Unavailable,
)
from scheduler.leader.activations import Activations, WorkerFailed, require_present
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership
from scheduler.leader.placer import Placer
from scheduler.leader.state import Activation, Entry, Waiter, WakeReason
from scheduler.leader.wait_reasons import why_waiting
from scheduler.leader.worker_calls import WorkerCalls
from scheduler.placement.packing import Demand
from scheduler.views import Event

_START_ATTEMPTS = 3
_CLOSED = "the cluster is shutting down"
# The detail of a "woke" event, for a wake that no caller waits for.
_DETAIL = {
    WakeReason.NONE: "none",
    WakeReason.TIMER_WAKE: "turn",
    WakeReason.SCHEDULED: "timer",
    WakeReason.DATA: "poke",
    WakeReason.REQUEST: "poke",
}


def _named_worker(entry: Entry) -> str | None:
    return next((waiter.worker for waiter in entry.waiters if waiter.worker), None)


@dataclass(eq=False)
class Waker:
    _lead: Leadership
    _actors: ActorTable
    _placer: Placer
    _calls: WorkerCalls
    _activations: Activations
    closed: bool = False  # For a shutdown. Callers wait until it is called off or made final.
    held: str = ""  # Why no actor may start for now. Callers are refused with it.
    _final: bool = False
    _deferred: dict[Entry, None] = field(default_factory=dict)  # The actors that those callers wait for.

    def touch(self, activation: Activation, *, continued: bool = False) -> None:
        """Record traffic. It is `continued` if it belongs to a call that began earlier."""
        now = activation.wanted_at = self._lead.now()
        activation.frozen, activation.idle_refusals = False, 0
        if activation.entry.history.use(now, continued=continued):
            activation.idle_until = None
            activation.review_popularity(now)
        activation.changed()
        if now < activation.extendable_until:
            until = min(now + self._lead.policy.min_residency, activation.extendable_until)
            activation.protected_until = max(activation.protected_until, until)

    def _pin(self, activation: Activation) -> str:
        tier = "frozen" if activation.frozen else "running"
        activation.open_calls += 1
        activation.calls += 1
        self.touch(activation)
        return tier

    def release(self, activation: Activation) -> None:
        activation.open_calls -= 1
        self.touch(activation, continued=True)
        if not activation.open_calls:
            activation.evict_refusals, activation.evict_at = 0, 0.0
            self._placer.replan()

    async def acquire(
        self, entry: Entry, timeout: float, *, worker: str | None = None, boot: bool = False
    ) -> tuple[Activation, str]:
        """Wake the actor if need be, and pin it until `release`. Returns its activation and the tier."""
        if entry.activation is not None and entry.activation.open:
            return entry.activation, self._pin(entry.activation)
        self._lead.require_records()
        require_present(entry)
        if self._final or self.held:
            raise Unavailable(self.held or _CLOSED)
        waiter = Waiter(asyncio.get_running_loop().create_future(), worker, boot)
        entry.waiters[waiter] = None
        if entry.ticket is not None and (entry.ticket.timer_wake or worker or boot):
            self._placer.withdraw(entry)  # It queues again on the new terms.
        self._begin(entry)
        self._placer.replan()  # It may have been queued with no caller, and held back for that.
        late = f"{entry.actor} was not running within {timeout:g} s"
        try:
            return await self._lead.wait(waiter.granted, timeout, late)
        except BaseException as error:
            granted = waiter.granted
            if granted.done() and not granted.cancelled() and granted.exception() is None:
                self.release(granted.result()[0])
            if isinstance(error, Timeout) and (reason := self.why_waiting(entry)):
                error.args = (f"{late}: {reason}",)
            entry.waiters.pop(waiter, None)
            if worker or boot or not (entry.waiters or entry.wake_reason):
                self._placer.withdraw(entry)
            raise

    def why_waiting(self, entry: Entry) -> str:
        if entry.waiters and entry in self._deferred:
            return "every actor is being suspended"
        return why_waiting(entry, self._placer.occupancy, len(self._placer.queue))

    def wake_in_background(
        self, entry: Entry, wake_reason: WakeReason, placed: Activation | None = None
    ) -> asyncio.Task[None]:
        """Wake the actor with no caller. `placed` is for an actor that is not being woken already."""
        entry.wake_reason = max(entry.wake_reason, wake_reason)
        if entry.ticket is not None and entry.ticket.timer_wake and wake_reason is not WakeReason.TIMER_WAKE:
            self._placer.withdraw(entry)
        return self._begin(entry, placed)

    def close(self) -> None:
        self.closed, self._final = True, False
        for ticket in self._placer.tickets():
            self._placer.withdraw(ticket.entry)

    def reopen(self) -> None:
        self.closed = self._final = False
        deferred, self._deferred = self._deferred, {}
        for entry in deferred:
            if entry.waiters:
                self._begin(entry)

    def stay_closed(self) -> None:
        self._final = self.closed
        deferred, self._deferred = self._deferred, {}
        for entry in deferred:
            self._refuse(entry, Unavailable(_CLOSED))

    def _begin(self, entry: Entry, placed: Activation | None = None) -> asyncio.Task[None]:
        if entry.waking is None:
            entry.waking = self._actors.operate(entry, self._wake(entry, placed))
        return entry.waking

    async def _wake(self, entry: Entry, placed: Activation | None) -> None:
        worker_failures = 0
        try:
            while placed or entry.wake_reason or (entry.waiters and entry not in self._deferred):
                reserved, placed = placed, None
                try:
                    await self._try_wake(entry, reserved)
                except Deposed:
                    raise
                except SchedulerError as error:
                    worker_failures += isinstance(error, WorkerFailed)
                    if not isinstance(error, WorkerFailed) or worker_failures >= _START_ATTEMPTS:
                        await self._fail(entry, error)
        except Exception as error:
            self._refuse(entry, error)
            raise
        finally:
            entry.waking = None

    async def _try_wake(self, entry: Entry, placed: Activation | None) -> None:
        began = self._lead.now()
        boot = False
        if placed is None:
            async with entry.lock:
                if not await self._needs_start(entry):
                    return
                boot = any(waiter.boot for waiter in entry.waiters)
                served = self._placer.enqueue(
                    entry,
                    Demand.of(entry.actor, boot=boot, worker=_named_worker(entry)),
                    bounded=entry.wake_reason <= WakeReason.TIMER_WAKE and bool(entry.waiters),
                    timer_wake=entry.wake_reason is WakeReason.TIMER_WAKE and not entry.waiters,
                )
            # Not under the lock, so that a queued actor can be suspended, forked or deleted.
            if (placed := await served) is None:
                return
        async with entry.lock:
            try:
                usable = await self._needs_start(entry) and not (placed.worker.lost or placed.worker.draining)
            except SchedulerError:
                self._placer.vacate(placed)
                raise
            # A timer wake may have reserved this room just before a caller named another worker.
            demand = Demand.of(entry.actor, boot=boot, worker=_named_worker(entry))
            if not usable or not demand.fits(placed.worker.info):
                self._placer.vacate(placed)
                return
            placed_at = self._lead.now()
            tier = await self._activations.start(placed, boot)
            why = "request" if entry.waiters else _DETAIL[entry.wake_reason]
            self._lead.emit(
                Event("woke", entry.actor, why, self._lead.now() - placed_at, tier, placed_at - began)
            )
            self._serve(placed, tier)

    async def _needs_start(self, entry: Entry) -> bool:
        """Whether the actor must be started. If it runs already, or may not wake now, deal with that."""
        if (activation := await self._activations.current(entry)) is not None:
            timer = entry.wake_reason is WakeReason.SCHEDULED
            self._serve(activation, None)
            if timer:
                await self._calls.attempt(activation, self._calls.fleet.thaw)
                await self._actors.apply(entry, lifecycle.Serve())
            return False
        actor = entry.actor
        if actor.explicitly_suspended and entry.wake_reason is not WakeReason.REQUEST:
            entry.wake_reason = WakeReason.NONE
        if self._final:
            self._refuse(entry, Unavailable(_CLOSED))
        elif self.closed and entry.waiters:
            self._deferred[entry] = None
        if self.closed or self.held or (not entry.waiters and (actor.retry_at or 0) > self._lead.wall()):
            wake_reason, entry.wake_reason = entry.wake_reason, WakeReason.NONE
            if wake_reason >= WakeReason.DATA:
                await self._actors.apply(entry, lifecycle.ScheduleWake())
            return False
        only_scheduled = not entry.waiters and entry.wake_reason is WakeReason.SCHEDULED
        if only_scheduled and Timer.SCHEDULED_WAKE.of(actor) is None:
            entry.wake_reason = WakeReason.NONE  # The alarm was called off.
        return bool(entry.waiters or entry.wake_reason)

    def _serve(self, activation: Activation, tier: str | None) -> None:
        """Answer the waiters. Each pins the actor here, so that it cannot be evicted before they run."""
        entry, policy, now = activation.entry, self._lead.policy, self._lead.now()
        if entry.wake_reason:
            activation.protected_until = now + policy.min_residency
            if entry.wake_reason >= WakeReason.DATA and tier is not None:
                activation.extendable_until = now + policy.max_data_residency
        waiters, entry.waiters = entry.waiters, {}
        for waiter in waiters:
            if not waiter.granted.done():
                found = self._pin(activation)
                waiter.granted.set_result((activation, tier or found))
        if entry.wake_reason >= WakeReason.DATA:
            self.touch(activation)
        elif not waiters:  # A wake for a timer is no use of the actor, so it does not put off an eviction.
            waited = policy.timer_wake_interval if entry.wake_reason is WakeReason.TIMER_WAKE else 0.0
            activation.wanted_at, activation.frozen = now - waited, False
            activation.changed()
        entry.wake_reason = WakeReason.NONE

    def _refuse(self, entry: Entry, error: Exception) -> None:
        waiters, entry.waiters = entry.waiters, {}
        for waiter in waiters:
            if not waiter.granted.done():
                waiter.granted.set_exception(error)

    async def _fail(self, entry: Entry, error: SchedulerError) -> None:
        self._refuse(entry, error)
        if isinstance(error, NotFound) or entry.actor.state is State.DELETING:
            entry.wake_reason = WakeReason.NONE
            return
        self._lead.emit(Event("wake-failed", entry.actor, str(error)))
        if isinstance(error, QuotaExceeded):
            self._lead.quota_refusals[error.quota] += 1
        if isinstance(error, NoCapacity) and not isinstance(error, NoWorkerFits | QuotaExceeded):
            return  # A wake with no caller queues again, outside the limit.
        wake_reason, entry.wake_reason = entry.wake_reason, WakeReason.NONE
        if wake_reason or (isinstance(error, WorkerFailed) and entry.actor.wake_at is not None):
            async with entry.lock:
                if entry.actor.state is State.SUSPENDED:
                    with contextlib.suppress(NotFound):
                        await self._actors.apply(entry, lifecycle.Defer(str(error)))
