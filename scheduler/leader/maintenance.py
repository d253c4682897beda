"""Decides when resident actors are parked for idleness, frozen or saved, and carries out evictions."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from scheduler.errors import RamNotSaved, SuspendFailed
from scheduler.fleet import Reason
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership
from scheduler.leader.slot_pool import SlotPool
from scheduler.leader.snapshot_commit import Declined, Saver
from scheduler.leader.state import Activation, Worker
from scheduler.leader.worker_calls import WorkerCalls
from scheduler.policy import backoff


@dataclass(eq=False)
class Maintenance:
    _lead: Leadership
    _actors: ActorTable
    _pool: SlotPool
    _calls: WorkerCalls
    _saver: Saver

    def evict(self, activation: Activation, why: str, reason: Reason = Reason.EVICT) -> None:
        activation.leaving, activation.left_at = True, self._lead.now()
        self._actors.operate(activation.entry, self._save(activation, reason, why))

    async def run(self) -> None:
        policy = self._lead.policy
        while True:
            await asyncio.sleep(min(max(policy.idle_timeout / 4, 0.01), policy.poll_every))
            for worker in self._pool.workers.values():
                if worker.silent_since is None:
                    self._evict_idle(worker)

    def save_due(self, activation: Activation) -> None:
        if not (activation.save_pending or activation.leaving):
            activation.save_pending = True
            saving = self._actors.operate(
                activation.entry, self._save(activation, Reason.CHECKPOINT, "periodic")
            )
            saving.add_done_callback(lambda _: setattr(activation, "save_pending", False))

    def _evict_idle(self, worker: Worker) -> None:
        """Park idle actors, a few at a time, since those used together fall idle together."""
        policy, now = self._lead.policy, self._lead.now()
        room = worker.info.background_limit - sum(
            activation.leaving and now < activation.left_at + policy.slow_after
            for activation in worker.activations
        )
        for activation in self._quiet(worker, policy.idle_timeout):
            # One that needs timer wakes is not asked; its next checkpoint tells whether it still does.
            may_leave = not (activation.unsaveable or activation.entry.actor.needs_timer_wakes)
            if room > 0 and may_leave and now >= max(activation.save_at, activation.idle_at):
                room -= 1
                self.evict(activation, "idle", Reason.IDLE)

    def _quiet(self, worker: Worker, seconds: float) -> list[Activation]:
        """The worker's activations that have been unused for `seconds`."""
        now = self._lead.now()
        return [
            activation
            for activation in worker.activations
            if now - activation.wanted_at >= seconds
            and activation.undisturbed
            and not activation.open_calls
            and now >= activation.protected_until
        ]

    async def _save(self, activation: Activation, reason: Reason, why: str) -> None:
        entry = activation.entry
        async with entry.lock:
            if not activation.open:
                return
            wanted = activation.open_calls or entry.waiters or entry.wake_reason
            if wanted and reason is not Reason.CHECKPOINT:
                activation.leaving = False
                return
            try:
                await self._saver.save(activation, reason, why)
            except Declined:
                now = self._lead.now()
                if reason is Reason.EVICT:
                    activation.evict_at = now + backoff(activation.evict_refusals, 0.02, 0.5)
                    activation.evict_refusals += 1
                elif reason is Reason.IDLE:
                    activation.idle_at = now + min(max(self._lead.policy.idle_timeout, 1.0), 30.0)
                else:
                    activation.save_at = now + 1.0
            except RamNotSaved:
                return  # Its next try is already set.
            except SuspendFailed:
                activation.save_at = self._lead.now() + backoff(activation.save_failures, 1.0, 30.0)
                activation.save_failures += 1
