"""Takes over from the last leader, then follows the workers' leases and audits their residents."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass, field

from scheduler.actor import State
from scheduler.errors import Deposed, Unavailable
from scheduler.fleet import Gone, Resident
from scheduler.leader.activations import Activations, was_committed
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership, log
from scheduler.leader.operations import Operations
from scheduler.leader.placer import Placer
from scheduler.leader.state import Activation, Worker
from scheduler.leader.worker_calls import WorkerCalls
from scheduler.records.protocol import Registration

_TAKEOVER_SECONDS = 2.0  # A dead worker must not hold up the service of the others.
_AUDITED_A_SECOND = 50  # Of a worker's residents, on average: one that has many is audited less often.


@dataclass(eq=False)
class WorkerMonitor:
    _lead: Leadership
    _actors: ActorTable
    _placer: Placer
    _calls: WorkerCalls
    _activations: Activations
    _operations: Operations
    _dead: set[str] = field(default_factory=set)  # Known dead, and perhaps still registered.
    # For each worker with no audit under way: when its last ended, and the share of a period until its next.
    _audited: dict[Worker, tuple[float, float]] = field(default_factory=dict)

    async def take_over(self) -> None:
        """Load the actors that are not Suspended, and reconcile each with its worker."""
        records, retry = self._lead.records, self._lead.retry
        total = await retry(records.count)
        ids = await retry(records.active)
        actors = await retry(lambda: records.load(ids))
        registrations = await retry(records.registrations)
        self._actors.states.update(actor.state for actor in actors)
        self._actors.states[State.SUSPENDED] = total - len(actors)
        pending = [self._add_worker(found) for found in registrations if found.info.id not in self._dead]
        for actor in actors:
            entry = self._actors.admit(actor)
            if actor.worker is not None:
                self._placer.adopt(entry, actor.worker)
            if actor.state is State.DELETING:
                pending.append(self._actors.operate(entry, self._operations.delete(entry, "requested")))
            elif entry.activation is not None:
                pending.append(self._reconcile(entry.activation, "the leading server changed"))
        self._lead.keep_running(self._follow_leases())
        self._lead.keep_running(self._keep_auditing())
        await asyncio.sleep(0)  # Each of those operations now has its actor's lock.
        self._lead.open()
        if pending:
            await asyncio.wait(pending, timeout=_TAKEOVER_SECONDS)

    def _reconcile(self, activation: Activation, cause: str) -> asyncio.Task[None]:
        async def reconcile() -> None:
            async with activation.entry.lock:
                if activation.entry.activation is activation and not activation.deleting:
                    await self._activations.reconcile(activation, cause)

        return self._actors.operate(activation.entry, reconcile())

    def _add_worker(self, found: Registration) -> asyncio.Task[None]:
        worker = self._placer.occupancy.add_worker(found.info)
        worker.beat, worker.beat_seen_at, worker.draining = found.beat, self._lead.now(), found.draining
        return self._lead.spawn(self._audit(worker))

    async def _follow_leases(self) -> None:
        policy, answered_at = self._lead.policy, self._lead.now()
        while True:
            await asyncio.sleep(policy.poll_every)
            try:
                found = {r.info.id: r for r in await self._lead.records.registrations()}
                now = self._lead.now()
                # If we could not reach Redis then perhaps the workers could not: they all start afresh.
                interrupted, answered_at = now - answered_at > policy.poll_every + 1.0, now
                await self._review(found, interrupted)
            except Deposed:
                raise
            except Unavailable:
                continue

    async def _review(self, found: dict[str, Registration], interrupted: bool) -> None:
        records, term, now = self._lead.records, self._lead.term, self._lead.now()
        for id in [id for id in self._placer.workers if id not in found]:
            self.lose_worker(id)
        self._dead &= found.keys()
        for id, registration in found.items():
            worker = self._placer.workers.get(id)
            if id in self._dead:
                await records.revoke(term, id, None)
            elif worker is None:
                self._add_worker(registration)
            elif interrupted or registration.beat != worker.beat:
                worker.beat, worker.beat_seen_at = registration.beat, now
                worker.changed()
            elif now - worker.beat_seen_at > registration.duration and await records.revoke(
                term, id, worker.beat
            ):
                self.lose_worker(id)

    def lose_worker(self, id: str) -> None:
        self._dead.add(id)
        if (worker := self._placer.workers.get(id)) is None:
            return
        if worker.activations:
            log.warning("worker %s was lost with %d actors", worker.info.name, len(worker.activations))
        self._placer.occupancy.remove_worker(worker)
        self._placer.replan()
        self._calls.interrupt(worker)
        for activation in worker.activations:
            self.mark_dead(activation)

    def mark_dead(self, activation: Activation) -> None:
        async def mark_dead() -> None:
            async with activation.entry.lock:
                await self._activations.mark_dead(activation)

        activation.stop_serving()
        self._actors.operate(activation.entry, mark_dead())

    async def _keep_auditing(self) -> None:
        policy = self._lead.policy
        while True:
            await asyncio.sleep(policy.poll_every)
            now = self._lead.now()
            for worker, (audited_at, share) in list(self._audited.items()):
                period = max(policy.audit_every, len(worker.activations) / _AUDITED_A_SECOND)
                if worker.silent_since is not None or now - audited_at >= share * period:
                    del self._audited[worker]
                    self._lead.spawn(self._audit(worker))

    async def _audit(self, worker: Worker) -> None:
        """Repair what lost and late messages leave: sandboxes that are missing, paused or unknown."""
        known = {
            activation.activation_id: (activation, activation.entry.actor.revision)
            for activation in worker.activations
            if activation.epoch
        }
        with contextlib.suppress(Gone):
            residents = await self._calls.residents(worker)
            for activation_id, (activation, revision) in known.items():
                resident = residents.get(activation_id)
                differs = resident is None or resident.awaiting_commit
                if differs and activation.undisturbed and activation.entry.actor.revision == revision:
                    self._reconcile(activation, "")
            for activation_id, resident in residents.items():
                if activation_id not in known and self._actors.activation_of(activation_id) is None:
                    await self._release_stray(worker, resident)
            # A random share of the first period, so that the workers' audits fall apart.
            self._audited[worker] = self._lead.now(), 1.0 if worker.audited else self._lead.random.random()
            worker.audited = True
            worker.changed()
            self._placer.replan()
            self._placer.on_vacancy()

    async def _release_stray(self, worker: Worker, resident: Resident) -> None:
        found = await self._lead.retry(lambda: self._lead.records.load([resident.activation_id.actor]))
        committed = bool(found) and was_committed(found[0], resident)
        await self._calls.release(worker, resident.activation_id, committed)
