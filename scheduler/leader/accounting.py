"""Computes an activation's share of its worker's load, whether it can be evicted, and its idle deadline."""

from __future__ import annotations

import math
from typing import NamedTuple

from scheduler.leader.state import Activation
from scheduler.placement.room import Load
from scheduler.policy import Policy, backoff

NEWCOMER_SECONDS = 5.0
_LONGEST_IDLE_RETRY_SECONDS = 600.0


class Accounting(NamedTuple):
    load: Load = Load()
    doing: str = ""  # For a caller that wonders why no room comes free.
    idle: bool = False  # It may be evicted.
    in_demand: bool = False  # It may be evicted, but calls keep coming for it.
    timed_out: bool = False  # It is to be parked for idleness.
    until: float = math.inf  # When time alone may next change any of this.


def accounting_of(activation: Activation, now: float, policy: Policy) -> Accounting:
    memory, leaving, place = activation.memory, activation.leaving, not activation.unsaveable
    evictable_at, in_demand_until = activation.evictable_at(), activation.in_demand_until
    new_until, timeout_at = activation.placed_at + NEWCOMER_SECONDS, _timeout_at(activation, policy)
    if leaving:
        evictable_at, slow_at = math.inf, activation.left_at + policy.slow_after
    else:
        slow_at = activation.placed_at + policy.slow_after if activation.starting else -math.inf
    timeout_at = max(timeout_at, evictable_at)

    evictable, wanted, new, prompt = (
        evictable_at <= now,
        now < in_demand_until,
        now < new_until,
        now < slow_at,
    )
    load = Load(
        activations=1,
        memory=memory,
        places=place,
        residents=activation.epoch > 0,
        frozen=activation.frozen,
        clean=activation.clean,
        leaving=leaving,
        leaving_memory=memory * leaving,
        leaving_places=place and leaving,
        prompt_leaving=prompt and leaving,
        starts=prompt and not leaving,
        background_starts=prompt and not leaving and activation.background,
        newcomers=new and not wanted,
        popular=now < activation.popular_until,
        idle_memory=memory * (evictable and not wanted),
        in_demand_memory=memory * (evictable and wanted),
        lasting_memory=memory * (not (evictable or leaving or new)),
    )
    until = math.inf
    for at in (evictable_at, in_demand_until, activation.popular_until, new_until, slow_at, timeout_at):
        if now < at < until:
            until = at
    return Accounting(
        load, _doing(activation), evictable and not wanted, evictable and wanted, timeout_at <= now, until
    )


def _timeout_at(activation: Activation, policy: Policy) -> float:
    """One that refused is asked again. If it has timers it will likely refuse again, so ever more rarely."""
    refusals = activation.idle_refusals if activation.entry.actor.needs_timer_wakes else 0
    pause = min(max(policy.idle_timeout, 1.0), 30.0)
    if refusals > 1:
        pause = backoff(refusals - 1, pause, _LONGEST_IDLE_RETRY_SECONDS)
    return max(activation.wanted_at + policy.idle_timeout, activation.idle_refused_at + pause)


def _doing(activation: Activation) -> str:
    if activation.unsaveable:
        return "that cannot be saved"
    if activation.leaving or activation.checkpointing:
        return "being saved"
    if not activation.open:
        return "starting"
    if activation.open_calls:
        return "in a call"
    if activation.save_failures:
        return "whose last save failed"
    return "using CPU" if activation.evict_refusals else "just used"
