"""Starts an activation, reconciles it with its worker, and ends it. The caller holds the actor's lock.

Each leaves the actor either serving or Suspended with its memory free, unless it is being deleted.
"""

from __future__ import annotations

from dataclasses import dataclass

from scheduler import lifecycle
from scheduler.actor import Actor, State
from scheduler.errors import NotFound, StartFailed
from scheduler.fleet import Busy, Failed, Gone, Launch, Resident, Unreachable
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership
from scheduler.leader.placer import Placer
from scheduler.leader.state import Activation, Entry
from scheduler.leader.worker_calls import WorkerCalls
from scheduler.views import Event


class WorkerFailed(StartFailed):
    """A start failed through its worker's fault, so another worker may succeed."""


def require_present(entry: Entry) -> None:
    if entry.actor.state is State.DELETING:
        raise NotFound(f"actor {entry.actor} was deleted")


def was_committed(actor: Actor, resident: Resident) -> bool:
    """Whether the save that a resident has not yet heard the end of became the actor's snapshot."""
    if resident.snapshot is not None:
        return resident.snapshot == actor.snapshot
    return resident.awaiting_commit and actor.pending is None and actor.epoch == resident.activation_id.epoch


@dataclass(eq=False)
class Activations:
    _lead: Leadership
    _actors: ActorTable
    _placer: Placer
    _calls: WorkerCalls

    async def start(self, activation: Activation, boot: bool) -> str:
        """Bring the actor up in the room set aside for it, and return the tier."""
        entry, worker = activation.entry, activation.worker
        entry.activation = activation
        place = lifecycle.Place(worker.info.id, worker.info.node, boot)
        try:
            placed = await self._actors.apply(entry, place)
        except NotFound:
            self._placer.vacate(activation)
            raise
        actor = entry.actor
        activation.epoch = actor.epoch
        activation.changed()
        launch = Launch(
            activation.activation_id,
            actor.atespace,
            actor.name,
            actor.incarnation,
            actor.spec,
            actor.snapshot,
            shared=placed.references > 1,
            boot=boot or actor.boot,
            size=actor.held_bytes,
            ram_needs=actor.ram_needs,
        )
        try:
            started = await self._calls.start(activation, launch)
        except Failed as error:
            await self._actors.apply(entry, lifecycle.FailStart(activation.epoch, str(error)))
            self._placer.vacate(activation)
            raise StartFailed(f"{actor} could not start: {error}", error.code) from error
        except (Busy, Gone, Unreachable) as error:
            if isinstance(error, Gone) and not worker.lost:
                activation.crash = activation.crash or str(error) or "its sandbox died"
            await self.reconcile(activation, str(error), boot=boot)
            tier = "stored" if actor.snapshot else "new"
        else:
            activation.memory, tier = started.memory, started.tier
            activation.changed()
            step = lifecycle.Start(activation.epoch, boot, started.needs_timer_wakes)
            await self._actors.apply(entry, step)
            await self.reopen(activation)
        require_present(entry)
        if not activation.open:
            kind = WorkerFailed if activation.crash is None else StartFailed
            raise kind(f"{actor} could not start: {entry.actor.last_error}", reason=entry.actor.last_error)
        self._placer.replan(even_if_nobody_waits=activation.memory > actor.measured_memory)
        return tier

    async def reconcile(self, activation: Activation, cause: str, *, boot: bool = False) -> None:
        """Ask the worker what became of the activation, and make the record and the worker agree."""
        entry, worker = activation.entry, activation.worker
        activation.stop_serving()
        activation.set_leaving(False)
        try:
            # A wake that is given up loses the connections that were held for the actor.
            is_waking = entry.actor.state is State.RESUMING
            restores = not (boot or entry.actor.boot or entry.actor.snapshot is None)
            may_have_run = not is_waking or await self._calls.await_start(activation, restores=restores)
            residents = await self._calls.residents(worker, activation)
        except Gone:
            await self.reopen(activation)
            return
        resident = residents.get(activation.activation_id)
        if (resident is None or resident.booted) and entry.actor.state is State.RESUMING:
            await self._calls.release(activation.worker, activation.activation_id, committed=False)
            await self._record_loss(activation, cause, may_have_run=may_have_run)
            return
        if resident is None:
            activation.crash = activation.crash or f"its sandbox is no longer on worker {worker.info.name}"
        else:
            activation.memory = resident.memory
            activation.changed()
            if resident.awaiting_commit:
                await self.proceed(activation, was_committed(entry.actor, resident))
            if entry.actor.state is State.RESUMING:
                await self._actors.apply(entry, lifecycle.Start(activation.epoch, boot))
            elif entry.actor.pending is not None:
                await self._actors.apply(entry, lifecycle.AbortSave(activation.epoch, cause))
        await self.reopen(activation)

    async def proceed(self, activation: Activation, committed: bool) -> None:
        try:
            await self._calls.proceed(activation, committed)
        except Gone as error:
            if activation.alive:
                activation.crash = str(error) or "its sandbox is gone"

    async def reopen(self, activation: Activation) -> None:
        """Let calls through again, or record the activation's death if it died meanwhile."""
        if activation.alive and activation.entry.actor.state is State.RUNNING:
            activation.serve()
        else:
            await self.mark_dead(activation)

    async def mark_dead(self, activation: Activation) -> None:
        """Record that the sandbox or its worker died."""
        activation.stop_serving()
        if activation.entry.activation is not activation or activation.entry.actor.state is State.DELETING:
            return
        activation.set_leaving(True)
        await self._calls.release(activation.worker, activation.activation_id, committed=False)
        reason = activation.crash or f"worker {activation.worker.info.name} was lost"
        await self._record_loss(activation, reason)

    async def _record_loss(self, activation: Activation, reason: str, *, may_have_run: bool = True) -> None:
        """Put the actor back at its last snapshot. Requires that the sandbox can no longer run."""
        entry, rollbacks = activation.entry, activation.entry.actor.rollbacks
        crashed = activation.crash is not None
        await self._actors.apply(entry, lifecycle.Lose(activation.epoch, reason, crashed, may_have_run))
        self._placer.vacate(activation)
        if entry.actor.rollbacks > rollbacks:
            self._lead.emit(Event("rolled-back", entry.actor, entry.actor.rollback_reason, lost_work=True))

    async def release(self, activation: Activation, committed: bool) -> None:
        activation.leave()
        await self._calls.release(activation.worker, activation.activation_id, committed)
        self._placer.vacate(activation)

    async def current(self, entry: Entry) -> Activation | None:
        """The actor's activation, once any death that was reported has been recorded."""
        if entry.activation is not None and not entry.activation.alive:
            await self.mark_dead(entry.activation)
        require_present(entry)
        return entry.activation
