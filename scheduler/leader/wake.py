"""Decides whether an actor wakes (`Waker._needs_slot`), then queues it for a slot and starts it.

One task does so for each actor, however many callers want it.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass

from scheduler import lifecycle
from scheduler.actor import State, Timer
from scheduler.errors import Deposed, NoCapacity, NotFound, NoWorkerFits, SchedulerError, Timeout, Unavailable
from scheduler.leader.activations import Activations, WorkerFailed, require_present
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership
from scheduler.leader.slot_pool import SlotPool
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
    _pool: SlotPool
    _calls: WorkerCalls
    _activations: Activations
    closed: bool = False

    def touch(self, activation: Activation) -> None:
        now = activation.wanted_at = self._lead.now()
        activation.frozen = False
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
        self.touch(activation)
        if not activation.open_calls:
            activation.evict_refusals, activation.evict_at = 0, 0.0
            self._pool.replan()

    async def acquire(
        self, entry: Entry, timeout: float, *, worker: str | None = None, boot: bool = False
    ) -> tuple[Activation, str]:
        """Wake the actor if need be, and pin it until `release`. Returns its activation and the tier."""
        if entry.activation is not None and entry.activation.open:
            return entry.activation, self._pin(entry.activation)
        self._lead.require_records()
        require_present(entry)
        if self.closed:
            raise Unavailable(_CLOSED)
        waiter = Waiter(asyncio.get_running_loop().create_future(), worker, boot)
        entry.waiters[waiter] = None
        if entry.ticket is not None and (entry.ticket.timer_wake or worker or boot):
            self._pool.withdraw(entry)  # It queues again on the new terms.
        self._begin(entry)
        self._pool.replan()  # It may have been queued with no caller, and held back for that.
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
                self._pool.withdraw(entry)
            raise

    def why_waiting(self, entry: Entry) -> str:
        return why_waiting(entry, self._pool.workers.values(), len(self._pool.queue))

    def wake_in_background(
        self, entry: Entry, wake_reason: WakeReason, slot: Activation | None = None
    ) -> asyncio.Task[None]:
        """Wake the actor with no caller. `slot` is for an actor that is not being woken already."""
        entry.wake_reason = max(entry.wake_reason, wake_reason)
        if entry.ticket is not None and entry.ticket.timer_wake and wake_reason is not WakeReason.TIMER_WAKE:
            self._pool.withdraw(entry)
        return self._begin(entry, slot)

    def close(self) -> None:
        self.closed = True
        for ticket in list(self._pool.queue):
            self._pool.withdraw(ticket.entry)

    def _begin(self, entry: Entry, slot: Activation | None = None) -> asyncio.Task[None]:
        if entry.waking is None:
            entry.waking = self._actors.operate(entry, self._wake(entry, slot))
        return entry.waking

    async def _wake(self, entry: Entry, slot: Activation | None) -> None:
        worker_failures = 0
        try:
            while slot or entry.waiters or entry.wake_reason:
                reserved, slot = slot, None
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

    async def _try_wake(self, entry: Entry, slot: Activation | None) -> None:
        began = self._lead.now()
        boot = False
        if slot is None:
            async with entry.lock:
                if not await self._needs_slot(entry):
                    return
                boot = any(waiter.boot for waiter in entry.waiters)
                served = self._pool.enqueue(
                    entry,
                    Demand.of(entry.actor, boot=boot, worker=_named_worker(entry)),
                    bounded=entry.wake_reason <= WakeReason.TIMER_WAKE and bool(entry.waiters),
                    timer_wake=entry.wake_reason is WakeReason.TIMER_WAKE and not entry.waiters,
                )
            # Not under the lock, so that a queued actor can be suspended, forked or deleted.
            if (slot := await served) is None:
                return
        async with entry.lock:
            try:
                usable = await self._needs_slot(entry) and not (slot.worker.lost or slot.worker.draining)
            except SchedulerError:
                self._pool.vacate(slot)
                raise
            # A timer wake may have reserved this slot just before a caller named another worker.
            demand = Demand.of(entry.actor, boot=boot, worker=_named_worker(entry))
            if not usable or not demand.fits(slot.worker.info):
                self._pool.vacate(slot)
                return
            placed = self._lead.now()
            tier = await self._activations.start(slot, boot)
            why = "request" if entry.waiters else _DETAIL[entry.wake_reason]
            self._lead.emit(Event("woke", entry.actor, why, self._lead.now() - placed, tier, placed - began))
            self._serve(slot, tier)

    async def _needs_slot(self, entry: Entry) -> bool:
        """Whether the actor must be started. If it runs already, or may not wake now, deal with that."""
        if (activation := await self._activations.current(entry)) is not None:
            timer = entry.wake_reason is WakeReason.SCHEDULED
            self._serve(activation, None)
            if timer:
                await self._calls.attempt(activation, self._calls.fleet.thaw)
                await self._actors.apply(entry, lifecycle.Serve())
            return False
        actor = entry.actor
        if actor.paused_by_user and entry.wake_reason is not WakeReason.REQUEST:
            entry.wake_reason = WakeReason.NONE
        if self.closed:
            self._refuse(entry, Unavailable(_CLOSED))
        postponed = self.closed or (actor.retry_at or 0) > self._lead.wall()
        if not entry.waiters and entry.wake_reason and postponed:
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
        self.touch(activation)
        if entry.wake_reason is WakeReason.TIMER_WAKE and not waiters:
            # A timer wake is no sign of being wanted: it is the first to go when its time is up.
            activation.wanted_at = now - policy.timer_wake_interval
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
        if isinstance(error, NoCapacity) and not isinstance(error, NoWorkerFits):
            return  # A wake with no caller queues again, outside the limit.
        wake_reason, entry.wake_reason = entry.wake_reason, WakeReason.NONE
        if wake_reason or (isinstance(error, WorkerFailed) and entry.actor.wake_at is not None):
            async with entry.lock:
                if entry.actor.state is State.SUSPENDED:
                    with contextlib.suppress(NotFound):
                        await self._actors.apply(entry, lifecycle.Defer(str(error)))
