"""The operations that callers ask for on one actor: resume, suspend, checkpoint, fork and the rest."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from scheduler import lifecycle
from scheduler.actor import Actor, State
from scheduler.errors import Invalid, NoCapacity, NotFound, SuspendFailed, Timeout
from scheduler.fleet import Reason, Saved
from scheduler.leader.activations import Activations, require_present
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership
from scheduler.leader.placer import Placer
from scheduler.leader.snapshot_commit import Saver
from scheduler.leader.state import Activation, Entry
from scheduler.leader.stored_quotas import ALWAYS_KEPT
from scheduler.leader.wake import Waker
from scheduler.leader.worker_calls import WorkerCalls
from scheduler.placement.packing import Demand
from scheduler.views import Event, Grant


def grant_of(activation: Activation, tier: str) -> Grant:
    actor = activation.entry.actor
    return Grant(activation.activation_id, actor.incarnation, tier, actor.rollbacks, activation.worker.info)


@dataclass(eq=False)
class Operations:
    """Callers' operations. Each takes the actor's lock, and must be run through `ActorTable.operate`."""

    _lead: Leadership
    _actors: ActorTable
    _placer: Placer
    _calls: WorkerCalls
    _activations: Activations
    _saver: Saver
    _waker: Waker

    async def resume(self, entry: Entry, worker: str | None, boot: bool, timeout: float) -> Grant:
        deadline = self._lead.now() + timeout
        if worker is not None:
            if all(found.draining for found in self._placer.named(worker)):
                raise Invalid(f"worker {worker} is drained and takes no actors")
            self._placer.require_fit(entry.actor, Demand.of(entry.actor, boot=boot, worker=worker))
        while True:
            activation, tier = await self._waker.acquire(entry, timeout, worker=worker, boot=boot)
            try:
                if worker in (None, activation.worker.info.name):
                    granted = grant_of(activation, tier)
                    if tier == "frozen":
                        await self._calls.attempt(activation, self._calls.fleet.thaw)
                    return granted
                async with entry.lock:
                    if await self._activations.current(entry) is activation:
                        await self._saver.save(activation, Reason.EXPLICIT, "moved")
            finally:
                self._waker.release(activation)
            if (timeout := deadline - self._lead.now()) <= 0:
                raise Timeout(f"{entry.actor} was suspended, but did not reach worker {worker} in time")

    async def suspend(self, entry: Entry, explicit: bool) -> None:
        def then(saved: Saved) -> list[lifecycle.Step]:
            if explicit:
                return [lifecycle.Pause()]
            # It asked to be parked, so it does not take the next free room.
            return [lifecycle.ScheduleWake(self._lead.policy.timer_wake_interval)] * saved.needs_timer_wakes

        rollbacks = entry.actor.rollbacks
        async with entry.lock:
            if activation := await self._current_unless_lost(entry, rollbacks):
                await self._saver.save(
                    activation, Reason.EXPLICIT, "explicit" if explicit else "requested", then
                )
            elif explicit:
                was_paused = entry.actor.explicitly_suspended
                await self._actors.apply(entry, lifecycle.Pause())
                if not was_paused:
                    self._lead.emit(Event("paused", entry.actor))
                if not entry.waiters:
                    self._placer.withdraw(entry)

    async def _current_unless_lost(self, entry: Entry, rollbacks: int) -> Activation | None:
        """The activation, if any. Raises if state was lost meanwhile, which must not pass for saved."""
        activation = await self._activations.current(entry)
        if entry.actor.rollbacks > rollbacks:
            reason = entry.actor.rollback_reason
            raise SuspendFailed(f"{entry.actor} is back at its last snapshot: {reason}", reason)
        return activation

    async def park(self, entry: Entry, why: str, *, resume: bool, only: Activation | None = None) -> None:
        """Park the actor, whatever it is doing, for a drain or a shutdown."""
        async with entry.lock:
            try:
                if (activation := await self._activations.current(entry)) and only in (None, activation):
                    await self._saver.save(
                        activation, Reason.EXPLICIT, why, lambda _: [lifecycle.ScheduleWake()] * resume
                    )
            except NotFound:
                return

    async def drain(self, activation: Activation) -> None:
        deadline = self._lead.now() + self._lead.policy.drain_timeout
        while activation.open_calls and activation.open and self._lead.now() < deadline:
            await asyncio.sleep(0.05)
        await self.park(activation.entry, "drained", resume=False, only=activation)

    async def checkpoint(self, entry: Entry, keep: bool, annotations: tuple[str, ...]) -> str:
        if keep and len(entry.actor.checkpoints) >= lifecycle.MAX_CHECKPOINTS:
            raise NoCapacity(f"{entry.actor} already keeps {lifecycle.MAX_CHECKPOINTS} checkpoints: drop one")
        if keep and len(entry.actor.checkpoints) >= ALWAYS_KEPT:
            await self._actors.quotas.require_storage(entry.actor.atespace)
        acquired = None
        if entry.actor.snapshot is None:  # There is nothing to name until it has run.
            acquired, _ = await self._waker.acquire(entry, self._lead.policy.wake_timeout)
        rollbacks = entry.actor.rollbacks
        try:
            async with entry.lock:
                steps = [lifecycle.Keep(annotations)] * keep
                if activation := await self._current_unless_lost(entry, rollbacks):
                    await self._saver.save(activation, Reason.CHECKPOINT, "requested", lambda _: steps)
                else:
                    await self._actors.apply(entry, *steps)
                if entry.actor.snapshot is None:
                    reason = entry.actor.last_error
                    raise SuspendFailed(f"{entry.actor} has no state to save: {reason}", reason)
                return entry.actor.snapshot
        finally:
            if acquired is not None:
                self._waker.release(acquired)

    async def drop_checkpoint(self, entry: Entry, snapshot: str) -> None:
        async with entry.lock:  # A rollback must not lose its target half way.
            await self._actors.apply(entry, lifecycle.Drop(snapshot))

    async def rollback(self, entry: Entry, step: lifecycle.Rollback, then: Sequence[lifecycle.Step]) -> None:
        async with entry.lock:
            activation = await self._activations.current(entry)
            lifecycle.checkpoint_of(entry.actor, step.snapshot)
            if activation is not None:
                # The sandbox goes first, so that a change of leader cannot leave two copies running.
                activation.leave()
                await self._calls.release(activation.worker, activation.activation_id, committed=False)
            await self._actors.apply(entry, step, *then)
            if activation is not None:
                self._placer.vacate(activation)
            self._lead.emit(Event("rolled-back", entry.actor, "requested"))

    async def went_back(self, entry: Entry, step: lifecycle.WentBack) -> bool:
        async with entry.lock:
            if not step.is_news_to(entry.actor):
                return True
            if entry.actor.state is not State.SUSPENDED:
                return False
            await self._actors.apply(entry, step)
            self._lead.emit(Event("rolled-back", entry.actor, step.reason, lost_work=True))
            return True

    async def fork(self, entry: Entry, blanks: Sequence[Actor]) -> list[Actor]:
        rollbacks = entry.actor.rollbacks
        async with entry.lock:
            if activation := await self._current_unless_lost(entry, rollbacks):
                await self._saver.save(activation, Reason.CHECKPOINT, "fork")
            # The parent keeps its snapshot referenced until the children do.
            async with entry.writing:
                require_present(entry)
                children = [lifecycle.child_of(entry.actor, blank) for blank in blanks]
                await self._actors.insert(children)
            return children

    async def reboot(
        self,
        entry: Entry,
        spec: bytes,
        memory: int | None,
        pins: tuple[str, ...] | None,
        then: Sequence[lifecycle.Step],
    ) -> None:
        async with entry.lock:
            activation = await self._activations.current(entry)
            actor = entry.actor
            pins = actor.pins if pins is None else pins
            if missing := set(pins) - await self._lead.records.referenced(pins):
                raise NotFound(f"snapshot {min(missing)!r} does not exist, or nothing refers to it any more")
            memory = actor.memory if memory is None else memory
            steps = [lifecycle.Reboot(spec, memory, pins, actor.needs_timer_wakes), *then]
            if activation is not None:
                activation.stop_serving()
                await self._calls.terminate(activation)
                await self._saver.save(
                    activation, Reason.EXPLICIT, "reboot", lambda _: steps, files_suffice=True
                )
            else:
                await self._actors.apply(entry, *steps)
            self._lead.emit(Event("rebooted", entry.actor))

    async def delete(self, entry: Entry, why: str) -> None:
        """Delete the actor. Its record is marked before the lock is taken, to cut short a start or save."""
        await self._actors.apply(entry, lifecycle.Delete())
        self._placer.withdraw(entry)
        serving, interrupted = entry.activation is not None and entry.activation.open, entry.lock.locked()
        if (activation := entry.activation) is not None:
            activation.deleting = True
            activation.stop_serving()
            self._calls.interrupt(activation.worker, activation)
        async with entry.lock:
            if entry.removed:
                return
            if (activation := entry.activation) is not None:
                if serving and interrupted:  # A save may have left it paused, and deaf to SIGTERM.
                    await self._calls.attempt(activation, lambda id: self._calls.fleet.proceed(id, False))
                if serving:
                    await self._calls.terminate(activation)
                await self._activations.release(activation, committed=False)
            await self._actors.remove(entry)
            self._lead.emit(Event("deleted", entry.actor, why))
