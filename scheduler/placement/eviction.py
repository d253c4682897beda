"""The order in which a worker's residents are evicted. It does no I/O, and times are the caller's.

A resident's score is the work that evicting it would cause, for each byte freed and for each second that it
is expected to stay away. The lowest score leaves first. The expected absence is the longest of:

- its usual gap between uses, which keeps popular actors, and a stable part of a loop that does not fit;
- a share of the time for which it has been idle, which lets go of actors that were popular once;
- what remains of a wait that it has announced, as an agent does that calls a model.

Scores change as time passes, but each of the three keeps its order among residents of one cost per byte. So
each has a sorted index, the indexes are merged when a victim is needed, and nothing is ever rescanned.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from sortedcontainers import SortedList

T = TypeVar("T", bound=Hashable)
_Tie = tuple[float, int]  # Orders equal scores. No two are the same.

SAME_USE_SECONDS = 0.5  # Activity with no longer pause than this is one use.
_GAPS_REMEMBERED = 16
_IDLE_SHARE = 0.9  # Under 1, so that an actor in a loop does not look idle just before its turn.
_COST_STEPS = 2  # Costs per byte are rounded to this many values for each doubling, to keep the indexes few.
_MOST_UNSORTED = 32  # Changed residents are sorted in batches, so that a busy one is not moved at every use.

# Seconds of CPU. Only their proportions matter.
_RESTORE, _RESTORE_PER_BYTE = 0.15, 0.75 / 2**30
_SAVE, _SAVE_PER_BYTE = 0.2, 1.25 / 2**30


@dataclass(slots=True)
class History:
    """When an actor was used. Keep it while the actor is not resident, and pass it to `add` again."""

    used_at: float = -math.inf
    busy_since: float = -math.inf  # When its latest use began.
    gaps: int = 0
    # A harmonic mean, so that the long pause between two bursts does not hide the short ones within them.
    usual_gap: float = SAME_USE_SECONDS

    def use(self, now: float, *, continued: bool = False) -> bool:
        """Record activity, and say whether it began a new use. If `continued`, it never does."""
        gap, self.used_at = now - self.used_at, now
        if gap == math.inf:
            self.busy_since = now
            return True
        if continued or gap <= SAME_USE_SECONDS:
            return False
        self.busy_since = now
        self.gaps = min(self.gaps + 1, _GAPS_REMEMBERED)
        self.usual_gap = self.gaps / ((self.gaps - 1) / self.usual_gap + 1 / gap)
        return True


@dataclass(slots=True, eq=False)
class _Resident(Generic[T]):
    item: T
    history: History
    atespace: str
    priority: int
    size: int
    clean: bool
    idle_until: float = -math.inf


@dataclass(slots=True, eq=False)
class _Rank(Generic[T]):
    """What a resident's score was made from when it was last sorted."""

    resident: _Resident[T]
    tie: _Tie
    priority: int
    cost: float  # For each byte.
    gap: float
    due: float  # The end of an announced wait, or else its last use.

    @classmethod
    def of(cls, resident: _Resident[T], serial: int) -> _Rank[T]:
        history, size = resident.history, resident.size
        seconds = _RESTORE + _RESTORE_PER_BYTE * size
        if not resident.clean:
            seconds += _SAVE + _SAVE_PER_BYTE * size
        cost = 2 ** (round(math.log2(seconds / size) * _COST_STEPS) / _COST_STEPS)
        announced = resident.idle_until > history.used_at
        # Calls that never pause leave no gaps to learn from.
        unpausing = history.used_at - history.busy_since > history.usual_gap
        gap = SAME_USE_SECONDS if announced or unpausing else history.usual_gap
        # Of actors with one gap, as in a loop, the one that was just used is wanted last.
        tie = (-history.used_at if gap > SAME_USE_SECONDS else history.used_at, serial)
        return cls(resident, tie, resident.priority, cost, gap, max(resident.idle_until, history.used_at))


class _Ranking(Generic[T]):
    """A set of residents, by score. Those that are added take their places at the next `sort`."""

    def __init__(self) -> None:
        self._by_gap: SortedList[tuple[float, _Tie, _Rank[T]]] = SortedList()
        self._by_due: dict[float, SortedList[tuple[float, _Tie, _Rank[T]]]] = {}  # One for each cost.
        self._added: dict[_Rank[T], None] = {}

    def __bool__(self) -> bool:
        return bool(self._added or self._by_due)

    def add(self, rank: _Rank[T]) -> None:
        self._added[rank] = None

    def sort(self) -> None:
        for rank in self._added:
            self._by_gap.add((rank.cost / rank.gap, rank.tie, rank))
            if rank.cost not in self._by_due:
                self._by_due[rank.cost] = SortedList()
            self._by_due[rank.cost].add((rank.due, rank.tie, rank))
        self._added.clear()

    def remove(self, rank: _Rank[T]) -> None:
        if rank in self._added:
            del self._added[rank]
            return
        self._by_gap.remove((rank.cost / rank.gap, rank.tie, rank))
        self._by_due[rank.cost].remove((rank.due, rank.tie, rank))
        if not self._by_due[rank.cost]:
            del self._by_due[rank.cost]

    def lowest_first(
        self, now: float, evictable: Callable[[T], bool]
    ) -> Iterator[tuple[float, _Resident[T]]]:
        def by_absence(
            index: Iterator[tuple[float, _Tie, _Rank[T]]], factor: float
        ) -> Iterator[tuple[float, _Tie, _Rank[T]]]:
            for due, tie, rank in index:
                if (absence := (now - due) * factor) <= SAME_USE_SECONDS:
                    return
                yield rank.cost / absence, tie, rank

        idle = (by_absence(iter(index), _IDLE_SHARE) for index in self._by_due.values())
        waiting = (by_absence(reversed(index), -1) for index in self._by_due.values())
        seen = set()
        for score, tie, rank in heapq.merge(self._by_gap, *idle, *waiting):
            if tie not in seen:
                seen.add(tie)
                if evictable(rank.resident.item):
                    yield score, rank.resident


class EvictionOrder(Generic[T]):
    """One worker's residents. Every change costs O(log n), and most uses O(1)."""

    def __init__(self) -> None:
        self._residents: dict[T, _Resident[T]] = {}
        self._ranks: dict[_Resident[T], _Rank[T]] = {}
        self._unsorted: dict[_Resident[T], None] = {}
        self._all: _Ranking[T] = _Ranking()
        self._by_priority: dict[str, dict[int, _Ranking[T]]] = {}  # For each atespace.
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._residents)

    def __contains__(self, item: T) -> bool:
        return item in self._residents

    def add(
        self, item: T, history: History, *, atespace: str, size: int, priority: int = 0, clean: bool = False
    ) -> None:
        """This is no use of the actor: one that no caller has ever used leaves first."""
        self._residents[item] = resident = _Resident(item, history, atespace, priority, max(size, 1), clean)
        self._changed(resident)

    def remove(self, item: T) -> None:
        resident = self._residents.pop(item)
        self._unsorted.pop(resident, None)
        self._unrank(resident)

    def use(self, item: T, now: float, *, continued: bool = False) -> None:
        """A request or data came for it. `continued` marks a later frame of a request, or its end."""
        resident = self._residents[item]
        if resident.history.use(now, continued=continued):
            resident.idle_until = -math.inf
        self._changed(resident)

    def update(
        self, item: T, *, size: int | None = None, clean: bool | None = None, priority: int | None = None
    ) -> None:
        resident = self._residents[item]
        if size is not None:
            resident.size = max(size, 1)
        if clean is not None:
            resident.clean = clean
        if priority is not None:
            resident.priority = priority
        self._changed(resident)

    def expect_idle(self, item: T, until: float | None) -> None:
        """It will probably not be wanted before `until`. None, or a new use, takes that back."""
        resident = self._residents[item]
        resident.idle_until = -math.inf if until is None else until
        self._changed(resident)

    def victims(
        self, now: float, evictable: Callable[[T], bool] = lambda _: True
    ) -> Iterator[tuple[float, T]]:
        """The evictable residents, lazily, each after its score. Any change invalidates the iterator.

        Scores never fall from one to the next, and those of different workers can be compared. Scores alone
        decide how many bytes each atespace gives up. Its priorities decide which of its actors those are.
        """
        self._sort()
        owed: dict[str, int] = {}
        substitutes: dict[str, Iterator[_Resident[T]]] = {}
        for score, resident in self._all.lowest_first(now, evictable):
            atespace = resident.atespace
            if len(self._by_priority[atespace]) == 1:
                yield score, resident.item
                continue
            if atespace not in substitutes:
                substitutes[atespace] = self._lowest_priority_first(atespace, now, evictable)
            owed[atespace] = owed.get(atespace, 0) + resident.size
            while owed[atespace] > 0 and (substitute := next(substitutes[atespace], None)):
                owed[atespace] -= substitute.size
                yield score, substitute.item

    def _lowest_priority_first(
        self, atespace: str, now: float, evictable: Callable[[T], bool]
    ) -> Iterator[_Resident[T]]:
        rankings = self._by_priority[atespace]
        for priority in sorted(rankings):
            rankings[priority].sort()  # Only now, since most atespaces have one priority.
            for _, resident in rankings[priority].lowest_first(now, evictable):
                yield resident

    def _changed(self, resident: _Resident[T]) -> None:
        self._unsorted[resident] = None
        if len(self._unsorted) > _MOST_UNSORTED:
            self._sort()

    def _sort(self) -> None:
        for resident in self._unsorted:
            self._unrank(resident)
            self._ranks[resident] = rank = _Rank.of(resident, next(self._serials))
            self._all.add(rank)
            rankings = self._by_priority.setdefault(resident.atespace, {})
            if rank.priority not in rankings:
                rankings[rank.priority] = _Ranking()
            rankings[rank.priority].add(rank)
        self._unsorted.clear()
        self._all.sort()

    def _unrank(self, resident: _Resident[T]) -> None:
        if (rank := self._ranks.pop(resident, None)) is None:
            return
        self._all.remove(rank)
        rankings = self._by_priority[resident.atespace]
        rankings[rank.priority].remove(rank)
        if not rankings[rank.priority]:
            del rankings[rank.priority]
        if not rankings:
            del self._by_priority[resident.atespace]
