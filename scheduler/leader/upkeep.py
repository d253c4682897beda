"""What happens to resident actors unasked: eviction, freezing, the idle timeout and checkpoints."""

from __future__ import annotations

import asyncio

from scheduler.errors import SuspendFailed
from scheduler.fleet import Busy, Reason
from scheduler.leader.directory import Directory
from scheduler.leader.link import FLEET_ERRORS, Link
from scheduler.leader.pool import Pool
from scheduler.leader.state import Stay
from scheduler.leader.stays import Declined, Stays
from scheduler.leader.term import Leadership
from scheduler.policy import backoff
from scheduler.views import Event


class Upkeep:
    def __init__(
        self, leadership: Leadership, directory: Directory, pool: Pool, link: Link, stays: Stays
    ) -> None:
        self._lead = leadership
        self._directory = directory
        self._pool = pool
        self._link = link
        self._stays = stays

    def evict(self, stay: Stay, why: str, reason: Reason = Reason.EVICT) -> None:
        stay.leaving = True
        self._directory.operate(stay.entry, self._save(stay, reason, why))

    async def run(self) -> None:
        policy = self._lead.policy
        shortest = min(policy.freeze_after, policy.idle_timeout, policy.checkpoint_every)
        while True:
            await asyncio.sleep(min(max(shortest / 4, 0.01), policy.poll_every))
            now = self._lead.now()
            for stay in self._pool.stays():
                if stay.undisturbed and stay.worker.silent_since is None:
                    self._tend(stay, now)

    def _tend(self, stay: Stay, now: float) -> None:
        policy, entry = self._lead.policy, stay.entry
        quiet = -1.0 if stay.holds or now < stay.protected_until else now - stay.wanted_at
        may_save = now >= stay.save_at
        # An actor known to need turns is not asked; its next checkpoint tells whether it still does.
        if (
            quiet >= policy.idle_timeout
            and may_save
            and now >= stay.idle_at
            and not self._known_to_work(stay)
        ):
            self.evict(stay, "idle", Reason.IDLE)
        elif (
            may_save
            and now - stay.saved_at >= policy.checkpoint_every
            and (stay.dirty or entry.actor.needs_turns)
        ):
            self._directory.operate(entry, self._save(stay, Reason.CHECKPOINT, "periodic"))
        elif quiet >= policy.freeze_after and not stay.frozen and now >= stay.freeze_at:
            self._directory.operate(entry, self._freeze(stay))

    @staticmethod
    def _known_to_work(stay: Stay) -> bool:
        return stay.freeze_refusals > 0 and stay.entry.actor.needs_turns

    async def _save(self, stay: Stay, reason: Reason, why: str) -> None:
        async with stay.entry.lock:
            if not stay.open:
                return
            if reason is not Reason.CHECKPOINT and (stay.holds or stay.entry.waiters or stay.entry.errand):
                stay.leaving = False
                return
            try:
                await self._stays.save(stay, reason, why)
            except Declined:
                now = self._lead.now()
                if reason is Reason.EVICT:
                    stay.evict_at = now + backoff(stay.evict_refusals, 0.02, 0.5)
                    stay.evict_refusals += 1
                elif reason is Reason.IDLE:
                    stay.idle_at = now + min(max(self._lead.policy.idle_timeout, 1.0), 30.0)
                else:
                    stay.save_at = now + 1.0
            except SuspendFailed:
                stay.save_at = self._lead.now() + backoff(stay.save_failures, 1.0, 30.0)
                stay.save_failures += 1

    async def _freeze(self, stay: Stay) -> None:
        fleet, deadline, wanted_at = self._link.fleet, self._lead.policy.call_deadline, stay.wanted_at
        async with stay.entry.lock:
            if not stay.open or stay.holds:
                return
            try:
                await self._link.call(stay.worker, lambda: fleet.freeze(stay.activation), deadline, stay)
            except FLEET_ERRORS as error:
                stay.dirty |= isinstance(error, Busy)
                stay.freeze_at = self._lead.now() + backoff(stay.freeze_refusals, 1.0, 16.0)
                stay.freeze_refusals += 1
                return
            stay.freeze_refusals = 0
            if stay.holds or stay.wanted_at != wanted_at:
                await self._link.attempt(stay, fleet.thaw, deadline)
            else:
                stay.frozen = True
                self._lead.emit(Event("frozen", stay.entry.actor))
