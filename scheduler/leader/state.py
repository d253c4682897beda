"""The leader's in-memory state of workers, activations and actors. Times are the event loop's."""

from __future__ import annotations

import asyncio
import enum
import math
from dataclasses import dataclass, field

from scheduler.actor import Actor, State
from scheduler.fleet import ActivationId, Report, Usage, WorkerInfo
from scheduler.placement.packing import Demand

_REPEATED_CALLS, _DEMAND_SECONDS = 4, 0.5


@dataclass(slots=True, eq=False)
class Worker:
    info: WorkerInfo
    beat: int  # Its count of lease renewals, as last seen.
    beat_seen_at: float
    activations: dict[Activation, None] = field(default_factory=dict)
    calls: dict[asyncio.Timeout, Activation | None] = field(default_factory=dict)
    audited: bool = False  # Its residents have been compared with the records.
    draining: bool = False
    lost: bool = False
    silent_since: float | None = None
    report: Report | None = None

    @property
    def takes_actors(self) -> bool:
        return self.audited and self.beat > 0 and not self.draining and self.silent_since is None

    @property
    def slots_used(self) -> int:
        return sum(not activation.unsaveable for activation in self.activations)


@dataclass(slots=True, eq=False)
class Activation:
    """An actor's claim on a slot, from before it starts until after its sandbox is gone."""

    entry: Entry
    worker: Worker
    memory: int
    placed_at: float
    wanted_at: float
    epoch: int = 0
    open: bool = False  # It is serving, so `acquire` returns at once.
    leaving: bool = False  # It is on its way out, and placement counts on its slot.
    left_at: float = 0.0  # When its latest eviction began.
    deleting: bool = False  # It is being deleted, so only its teardown is worth waiting for.
    crash: str | None = None
    open_calls: int = 0  # Calls that pin it now: acquired and not yet released.
    calls: int = 0  # Calls so far.
    frozen: bool = False
    background: bool = False  # It is starting, and no caller waits for it.
    usage: Usage | None = None
    save_pending: bool = False
    expected_at: float = 0.0
    protected_until: float = 0.0  # It is not evicted before this.
    extendable_until: float = 0.0  # Until then, traffic extends its protection.
    # How often in a row each of these was refused or failed, and when to ask again.
    evict_refusals: int = 0
    evict_at: float = 0.0
    save_failures: int = 0
    save_at: float = 0.0
    idle_at: float = 0.0

    @property
    def activation_id(self) -> ActivationId:
        return ActivationId(self.worker.info.id, self.entry.actor.id, self.epoch)

    @property
    def alive(self) -> bool:
        return self.crash is None and not self.worker.lost and not self.deleting

    @property
    def undisturbed(self) -> bool:
        """Whether it is serving, with no operation under way."""
        return self.open and not self.entry.operations

    @property
    def unsaveable(self) -> bool:
        """Whether its RAM cannot be saved. It then keeps its memory, but does not count as using a slot."""
        actor = self.entry.actor
        return bool(actor.unsaveable and self.epoch) and actor.state is not State.RESUMING

    def in_demand(self, now: float) -> bool:
        """Whether calls keep coming, so that an eviction would be undone at once."""
        return self.calls >= _REPEATED_CALLS and now - self.wanted_at < _DEMAND_SECONDS

    def evictable_at(self) -> float:
        if self.open_calls or not self.undisturbed or self.unsaveable:
            return math.inf
        return max(self.protected_until, self.evict_at, self.save_at)


class WakeReason(enum.IntEnum):
    """Why an actor is to be woken with no caller. Of several reasons, the greatest counts."""

    NONE = 0
    TIMER_WAKE = 1  # It may be asleep on a timer of its own.
    SCHEDULED = 2  # An alarm, or a wake that its record schedules.
    DATA = 3  # Data waits for it.
    REQUEST = 4  # On a connection that was already open. It alone ends an explicit suspend.


@dataclass(slots=True, eq=False)
class Waiter:
    granted: asyncio.Future[tuple[Activation, str]]  # With the tier.
    worker: str | None = None
    boot: bool = False


@dataclass(slots=True, eq=False)
class Ticket:
    """An actor's place in the queue for a slot."""

    entry: Entry
    atespace: str
    demand: Demand
    bounded: bool
    timer_wake: bool
    since: float
    served: asyncio.Future[Activation | None]  # None if it was withdrawn.


@dataclass(slots=True, eq=False)
class Entry:
    """An actor's record, and all that is under way for it."""

    actor: Actor  # As last written.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # One operation at a time has the sandbox.
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    operations: int = 0
    activation: Activation | None = None
    waking: asyncio.Task[None] | None = None
    waiters: dict[Waiter, None] = field(default_factory=dict)
    wake_reason: WakeReason = WakeReason.NONE
    ticket: Ticket | None = None
    removed: bool = False

    @property
    def awaited(self) -> bool:
        """Whether a caller or incoming data waits for the actor."""
        return bool(self.waiters) or self.wake_reason >= WakeReason.DATA
