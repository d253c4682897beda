"""The leader's in-memory state of workers, activations and actors. Times are the event loop's."""

from __future__ import annotations

import asyncio
import enum
import math
from dataclasses import dataclass, field

from scheduler.actor import Actor, State
from scheduler.fleet import ActivationId, Report, Usage, WorkerInfo
from scheduler.placement.eviction import History
from scheduler.placement.packing import Demand
from scheduler.placement.room import Room

_REPEATED_CALLS, _DEMAND_SECONDS = 4, 0.5
# An actor is popular after this many gaps between uses, if they are this short. It is then expected back
# within a few of them.
_POPULAR_GAPS, _POPULAR_GAP_SECONDS, _EXPECTED_WITHIN_GAPS = 3, 2.5, 3


@dataclass(slots=True)
class Changes:
    """What has changed since `Occupancy` last counted it."""

    workers: dict[Worker, None] = field(default_factory=dict)
    activations: dict[Activation, None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Worker:
    """A worker, as the leader sees it. Call `changed` after any change that placement or a view could see."""

    info: WorkerInfo
    room: Room[Activation]
    changes: Changes
    report: Report  # Its last one.
    beat: int = 0  # Its count of lease renewals, as last seen.
    beat_seen_at: float = 0.0
    activations: dict[Activation, None] = field(default_factory=dict)
    calls: dict[asyncio.Timeout, Activation | None] = field(default_factory=dict)
    audited: bool = False  # Its residents have been compared with the records.
    draining: bool = False
    lost: bool = False
    silent_since: float | None = None

    @classmethod
    def of(cls, info: WorkerInfo, changes: Changes) -> Worker:
        return cls(info, Room(info, info.memory), changes, Report(info.memory, 0.0, 0, 0, []))

    @property
    def takes_actors(self) -> bool:
        return self.audited and self.beat > 0 and not self.draining and self.silent_since is None

    def changed(self) -> None:
        self.changes.workers[self] = None


@dataclass(slots=True, eq=False)
class Activation:
    """An actor's claim on a worker's memory, from before it starts until after its sandbox is gone.

    Call `changed` after any change. `ActorTable` does so for each write, and around each operation.
    """

    entry: Entry
    worker: Worker
    memory: int
    placed_at: float
    wanted_at: float
    epoch: int = 0
    starting: bool = False
    background: bool = False  # No caller waited for it when it was placed.
    open: bool = False  # It is serving, so `acquire` returns at once.
    leaving: bool = False  # It is on its way out, and placement counts on its memory.
    left_at: float = 0.0  # When it last began to leave.
    deleting: bool = False  # It is being deleted, so only its teardown is worth waiting for.
    crash: str | None = None
    open_calls: int = 0  # Calls that pin it now: acquired and not yet released.
    calls: int = 0  # Calls so far.
    popular_until: float = -math.inf
    usage: Usage | None = None  # As last reported.
    frozen: bool = False  # Reported so, and not touched since.
    unsaved_since: float = 0.0  # Roughly when its oldest unsaved work was done, unless it is clean.
    checkpointing: bool = False  # A periodic save is pending.
    saved_ahead_at: float = -math.inf  # When it was last saved because it would be evicted next.
    idle_until: float | None = None  # The end of a wait that it has announced.
    protected_until: float = 0.0  # It is not evicted before this.
    extendable_until: float = 0.0  # Until then, traffic extends its protection.
    # How often in a row each of these was refused or failed, and when to ask again.
    evict_refusals: int = 0
    evict_at: float = 0.0
    save_failures: int = 0
    save_at: float = 0.0
    idle_refusals: int = 0
    idle_refused_at: float = -math.inf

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
        """Whether its RAM cannot be saved. It then keeps its memory, but is outside `max_residents`."""
        actor = self.entry.actor
        return bool(actor.unsaveable and self.epoch) and actor.state is not State.RESUMING

    @property
    def clean(self) -> bool:
        return self.usage is not None and self.usage.clean

    @property
    def in_demand_until(self) -> float:
        """Until when calls count as still coming, so that an eviction would be undone at once."""
        repeated = self.wanted_at + _DEMAND_SECONDS if self.calls >= _REPEATED_CALLS else -math.inf
        return max(repeated, self.popular_until) if self.idle_until is None else repeated

    def review_popularity(self, now: float) -> None:
        """Call this at each use. Up to half a worker's residents are popular, so that the rest turn over."""
        history, load = self.entry.history, self.worker.room.load
        has_place = 2 * (load.popular + (now >= self.popular_until)) <= load.activations
        if has_place and history.gaps >= _POPULAR_GAPS and history.usual_gap <= _POPULAR_GAP_SECONDS:
            self.popular_until = now + _EXPECTED_WITHIN_GAPS * history.usual_gap

    def evictable_at(self) -> float:
        if self.open_calls or not self.undisturbed or self.unsaveable:
            return math.inf
        return max(self.protected_until, self.evict_at, self.save_at)

    def changed(self) -> None:
        self.worker.changes.activations[self] = None

    def serve(self) -> None:
        self.open, self.starting, self.leaving = True, False, False
        self.changed()

    def stop_serving(self) -> None:
        self.open = self.starting = False
        self.changed()

    def set_leaving(self, leaving: bool) -> None:
        if leaving and not self.leaving:
            self.left_at = asyncio.get_running_loop().time()
        self.leaving = leaving
        self.changed()

    def leave(self) -> None:
        self.stop_serving()
        self.set_leaving(True)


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
    """An actor's place in the queue."""

    entry: Entry
    atespace: str
    priority: int
    demand: Demand
    bounded: bool
    timer_wake: bool
    since: float
    served: asyncio.Future[Activation | None]  # None if it was withdrawn.
    promised: Room[Activation] | None = None  # Where room was last set aside for it.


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
    history: History = field(default_factory=History)  # Of its use, across activations.

    @property
    def awaited(self) -> bool:
        """Whether a caller or incoming data waits for the actor."""
        return bool(self.waiters) or self.wake_reason >= WakeReason.DATA

    def changed(self) -> None:
        if self.activation is not None:
            self.activation.changed()
