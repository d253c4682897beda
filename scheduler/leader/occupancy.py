"""Running sums and indexes of what the workers hold, so that no decision has to look at every resident.

Whoever changes an activation or a worker calls its `changed`, which only notes that. `refresh` counts again
what has changed, and what time alone has changed, so an actor that is called often is counted seldom.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import add, sub
from typing import NamedTuple

from sortedcontainers import SortedList

from scheduler.fleet import WorkerInfo
from scheduler.leader.accounting import Accounting, accounting_of
from scheduler.leader.resident_quotas import ResidentQuotas
from scheduler.leader.state import Activation, Changes, Worker
from scheduler.placement.packing import Rooms
from scheduler.placement.ranking import Ranking
from scheduler.placement.room import Load
from scheduler.policy import Policy

_ABSENT = Accounting()


class Totals(NamedTuple):
    """One worker's figures, or their sum. `Stats` documents most."""

    slots_used: int = 0
    residents: int = 0
    frozen: int = 0
    clean: int = 0
    memory: int = 0
    memory_used: int = 0
    waiting_for_slot: int = 0
    waiting_for_save: int = 0
    background_starts: int = 0  # How many actors with no caller could start now, outside the reserve.

    @classmethod
    def of(cls, worker: Worker) -> Totals:
        room, load = worker.room, worker.room.load
        has_room = room.open and room.free_memory > room.reserve(arriving=1)
        return cls(
            min(load.residents - load.frozen, worker.info.slots),
            load.residents,
            load.frozen,
            load.clean,
            room.capacity,
            load.memory,
            worker.report.waiting_for_slot,
            worker.report.waiting_for_save,
            max(min(room.free_places, room.starts(background=True)), 0) if has_room else 0,
        )


@dataclass(slots=True)
class _Counted:
    """How an activation was last counted."""

    serial: int
    accounting: Accounting = _ABSENT
    review_at: float = math.inf
    ranked_by: tuple[object, ...] | None = None  # What its place in the eviction order was made from.


@dataclass(eq=False)
class Occupancy:
    """The workers and their activations. Read any sum or index only after `refresh`."""

    _policy: Policy
    _now: Callable[[], float]
    workers: dict[str, Worker] = field(default_factory=dict)
    old_workers: dict[Worker, None] = field(default_factory=dict)  # Those of release 0.1.0.
    rooms: Rooms[Activation] = field(default_factory=Rooms)
    quotas: ResidentQuotas = field(default_factory=ResidentQuotas)
    slots: int = 0
    slow_leaving: int = 0  # Activations whose leaving has made way for the next.
    doings: Counter[str] = field(default_factory=Counter)
    timed_out: dict[Worker, OrderedDict[Activation, None]] = field(default_factory=dict)
    # The workers that have a resident to evict, and lack memory for their residents; for their reserve.
    overfull: dict[Worker, None] = field(default_factory=dict)
    below_reserve: dict[Worker, None] = field(default_factory=dict)

    _changes: Changes = field(default_factory=Changes)
    _counted: dict[Activation, _Counted] = field(default_factory=dict)
    _reviews: SortedList[tuple[float, int, Activation]] = field(default_factory=SortedList)
    _serials: Iterator[int] = field(default_factory=itertools.count)
    _totals: Totals = field(default_factory=Totals)
    _summed: dict[Worker, Totals] = field(default_factory=dict)
    _unsummed: dict[Worker, None] = field(default_factory=dict)
    _by_oldest_unsaved: Ranking[Worker] = field(
        default_factory=lambda: Ranking(lambda worker: (worker.report.oldest_unsaved,))
    )

    def add_worker(self, info: WorkerInfo) -> Worker:
        worker = self.workers[info.id] = Worker.of(info, self._changes)
        self.slots += info.slots
        if not info.max_residents:
            self.old_workers[worker] = None
        self.rooms.add(worker.room)
        worker.changed()
        return worker

    def lost_worker(self, id: str) -> Worker:
        """A stand-in for a worker that was gone before this term began."""
        worker = Worker.of(WorkerInfo(id, id, "", 0, "", 0, 0), self._changes)
        worker.lost = True
        return worker

    def remove_worker(self, worker: Worker) -> None:
        worker.lost = True
        del self.workers[worker.info.id]
        self.slots -= worker.info.slots
        self.rooms.remove(worker.room)
        self._by_oldest_unsaved.remove(worker)
        for index in (self.old_workers, self.overfull, self.below_reserve, self._unsummed):
            index.pop(worker, None)
        self._totals = Totals._make(map(sub, self._totals, self._summed.pop(worker, Totals())))
        for activation in worker.activations:
            activation.changed()

    def refresh(self) -> None:
        now, changes = self._now(), self._changes
        while self._reviews and self._reviews[0][0] <= now:
            _, _, activation = self._reviews.pop(0)
            self._counted[activation].review_at = math.inf
            activation.changed()
        for activation in changes.activations:
            self._count(activation, now)
        changes.activations.clear()
        for worker in changes.workers:
            if not worker.lost:
                self._index(worker)
        changes.workers.clear()

    def next_review(self) -> float:
        """When time alone may next change something."""
        return self._reviews[0][0] if self._reviews else math.inf

    def totals(self) -> Totals:
        self.refresh()
        for worker in self._unsummed:
            old, new = self._summed.get(worker, Totals()), Totals.of(worker)
            self._totals = Totals._make(map(add, self._totals, map(sub, new, old)))
            self._summed[worker] = new
        self._unsummed.clear()
        return self._totals

    def oldest_unsaved(self) -> float:
        self.refresh()
        return next((worker.report.oldest_unsaved for worker in self._by_oldest_unsaved), 0.0)

    def _index(self, worker: Worker) -> None:
        room = worker.room
        room.open, room.capacity = worker.takes_actors, min(worker.report.memory, worker.info.memory)
        self.rooms.update(room)
        self._by_oldest_unsaved.update(worker)
        self._unsummed[worker] = None
        free = room.coming_memory + room.promised_memory
        # Evicting the last resident would only bring it back.
        may_evict = room.open and room.evictable > 0 and room.load.activations - room.load.leaving > 1
        for index, short in ((self.overfull, free < 0), (self.below_reserve, free < room.reserve())):
            if short and may_evict:
                index[worker] = None
            else:
                index.pop(worker, None)

    def _count(self, activation: Activation, now: float) -> None:
        worker = activation.worker
        present = activation in worker.activations and not worker.lost
        if (counted := self._counted.get(activation)) is None:
            if not present:
                return
            counted = self._counted[activation] = _Counted(next(self._serials))
        old, new = counted.accounting, accounting_of(activation, now, self._policy) if present else _ABSENT
        counted.accounting = new
        self.quotas.count(activation, new)
        if new.load != old.load or new.idle != old.idle or new.in_demand != old.in_demand:
            worker.room.load = Load._make(map(add, worker.room.load, map(sub, new.load, old.load)))
            self.slow_leaving += new.load.slow_leaving - old.load.slow_leaving
            worker.changed()
        if new.doing != old.doing:
            self.doings[old.doing] -= bool(old.doing)
            self.doings[new.doing] += bool(new.doing)
        if new.timed_out != old.timed_out:
            self._set_timed_out(activation, new.timed_out)
        if old.in_demand:
            del worker.room.in_demand[activation]
        if new.in_demand:
            worker.room.in_demand[activation] = None
        if old.idle or new.idle:
            _rank(activation, counted)
        if new.until < counted.review_at or not present:  # A review that comes too early does no harm.
            self._set_review(activation, counted)
        if not present:
            del self._counted[activation]

    def _set_timed_out(self, activation: Activation, timed_out: bool) -> None:
        waiting = self.timed_out.setdefault(activation.worker, OrderedDict())
        if timed_out:
            waiting[activation] = None
        else:
            del waiting[activation]
        if not waiting:
            del self.timed_out[activation.worker]

    def _set_review(self, activation: Activation, counted: _Counted) -> None:
        if counted.review_at < math.inf:
            self._reviews.remove((counted.review_at, counted.serial, activation))
        counted.review_at = counted.accounting.until
        if counted.review_at < math.inf:
            self._reviews.add((counted.review_at, counted.serial, activation))


def _rank(activation: Activation, counted: _Counted) -> None:
    """Keep the activation in its worker's eviction order just while it is idle, so that none is skipped."""
    order, actor, history = activation.worker.room.idle, activation.entry.actor, activation.entry.history
    size, clean, idle_until = activation.memory, activation.clean, activation.idle_until
    ranked_by = (
        (history.used_at, size, clean, idle_until, actor.priority) if counted.accounting.idle else None
    )
    if ranked_by == counted.ranked_by:
        return
    if counted.ranked_by is not None:
        order.remove(activation)
    if ranked_by is not None:
        order.add(
            activation, history, atespace=actor.atespace, size=size, priority=actor.priority, clean=clean
        )
        order.expect_idle(activation, idle_until)
    counted.ranked_by = ranked_by
