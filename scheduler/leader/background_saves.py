"""Carries out the saves that no caller asks for: evictions, the idle time-out, and periodic checkpoints."""

from __future__ import annotations

import asyncio
import itertools
from dataclasses import dataclass

from scheduler.errors import RamNotSaved, SuspendFailed
from scheduler.fleet import Reason
from scheduler.leader.actor_table import ActorTable
from scheduler.leader.leadership import Leadership
from scheduler.leader.placer import Placer
from scheduler.leader.snapshot_commit import Declined, Saver
from scheduler.leader.state import Activation
from scheduler.policy import backoff


@dataclass(eq=False)
class BackgroundSaves:
    _lead: Leadership
    _actors: ActorTable
    _placer: Placer
    _saver: Saver

    async def run(self) -> None:
        policy = self._lead.policy
        while True:
            await asyncio.sleep(min(max(policy.idle_timeout / 4, 0.01), policy.poll_every))
            self._placer.free_memory()
            self._save_next_victims()
            self._park_timed_out()
            self._checkpoint_for_old_workers()

    def _save_next_victims(self) -> None:
        """So that the next eviction is a kill, and its caller waits for no save."""
        for victim in self._placer.next_victims():
            # One that may have a timer would be dirty again at its next thaw.
            is_at_rest = victim.frozen and not victim.entry.actor.needs_timer_wakes
            is_only_save = not any(each.checkpointing for each in victim.worker.activations)
            if is_at_rest and is_only_save and not victim.clean and victim.saved_ahead_at < victim.wanted_at:
                victim.saved_ahead_at = self._lead.now()
                self.checkpoint(victim)

    def _park_timed_out(self) -> None:
        """A few at a time, since actors that were used together fall idle together."""
        for worker, timed_out in self._placer.occupancy.timed_out.items():
            if worker.silent_since is None:
                for activation in itertools.islice(timed_out, max(worker.room.background_evictions, 0)):
                    self.evict(activation, "idle", Reason.IDLE)

    def _checkpoint_for_old_workers(self) -> None:
        """A worker of release 0.1.0 asks for no periodic saves, and serves until an upgrade replaces it."""
        due = self._lead.now() - self._lead.policy.checkpoint_every
        for worker in self._placer.occupancy.old_workers:
            for activation in worker.activations:
                if activation.undisturbed and activation.unsaved_since <= due:
                    activation.unsaved_since = self._lead.now()  # Or a failure would be retried at once.
                    self.checkpoint(activation)

    def evict(self, activation: Activation, why: str, reason: Reason = Reason.EVICT) -> None:
        activation.set_leaving(True)
        self._actors.operate(activation.entry, self._save(activation, reason, why))

    def checkpoint(self, activation: Activation) -> None:
        """Make a periodic save. The worker that asked for it asks again if no snapshot comes of it."""

        async def save() -> None:
            try:
                await self._save(activation, Reason.CHECKPOINT, "periodic")
            finally:
                activation.checkpointing = False
                activation.changed()

        if not (activation.checkpointing or activation.leaving):
            activation.checkpointing = True
            self._actors.operate(activation.entry, save())

    async def _save(self, activation: Activation, reason: Reason, why: str) -> None:
        entry = activation.entry
        async with entry.lock:
            if not activation.open:
                return
            wanted = activation.open_calls or entry.waiters or entry.wake_reason
            if wanted and reason is not Reason.CHECKPOINT:
                activation.set_leaving(False)
                return
            try:
                await self._saver.save(activation, reason, why)
            except Declined:
                now = self._lead.now()
                if reason is Reason.EVICT:
                    # While it has many neighbours that could leave in its place, it is asked less often.
                    longest = min(max(activation.worker.room.evictable / 16, 0.5), 30.0)
                    activation.evict_at = now + backoff(activation.evict_refusals, 0.02, longest)
                    activation.evict_refusals += 1
                elif reason is Reason.IDLE:
                    activation.idle_refused_at = now
                    activation.idle_refusals += 1
            except RamNotSaved:
                pass  # It is no victim until its worker has managed a periodic save.
            except SuspendFailed:
                activation.save_at = self._lead.now() + backoff(activation.save_failures, 1.0, 30.0)
                activation.save_failures += 1
            activation.changed()
