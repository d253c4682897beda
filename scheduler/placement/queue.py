"""The order in which waiting actors are placed."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from sortedcontainers import SortedList

TIMER_WAKE_SHARE = 4  # While others wait, one start in this many goes to a timer wake.


class Queued(Protocol):
    atespace: str
    priority: int
    bounded: bool  # Counts toward the limit.
    timer_wake: bool


T = TypeVar("T", bound=Queued)


class FairQueue(Generic[T]):
    """Round-robin between atespaces; within one, by priority and then by arrival. Timer wakes queue apart."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._arrivals: OrderedDict[T, int] = OrderedDict()  # Every item, with its serial number.
        self._serials = itertools.count()
        # The least recently served first.
        self._lanes: OrderedDict[str, SortedList[tuple[int, int, T]]] = OrderedDict()
        self._timer_wakes: OrderedDict[T, None] = OrderedDict()
        self._bounded: Counter[str] = Counter()
        self._bounded_total = 0
        self._since_timer_wake = 0

    def __len__(self) -> int:
        return len(self._arrivals)

    def __contains__(self, item: object) -> bool:
        return item in self._arrivals

    @property
    def full(self) -> bool:
        return self._bounded_total >= self._limit

    def add(self, item: T) -> T | None:
        """Queue `item`. When full, refuse and return the last of the atespace with the most waiting."""
        refused = None
        if item.bounded and self.full:
            greediest = max(self._bounded, key=self._bounded.__getitem__, default=item.atespace)
            if self._bounded[greediest] <= self._bounded[item.atespace] + 1:
                return item
            refused = next(other for _, _, other in reversed(self._lanes[greediest]) if other.bounded)
            self.remove(refused)
        serial = self._arrivals[item] = next(self._serials)
        if item.timer_wake:
            self._timer_wakes[item] = None
        else:
            if item.atespace not in self._lanes:
                self._lanes[item.atespace] = SortedList()
            self._lanes[item.atespace].add((-item.priority, serial, item))
        self._count(item, 1)
        return refused

    def remove(self, item: T) -> None:
        serial = self._arrivals.pop(item)
        if item.timer_wake:
            del self._timer_wakes[item]
        elif len(lane := self._lanes[item.atespace]) > 1:
            lane.remove((-item.priority, serial, item))
        else:
            del self._lanes[item.atespace]
        self._count(item, -1)

    def serve(self, item: T) -> None:
        """Remove it, and send its lane to the back."""
        self.remove(item)
        self._since_timer_wake = 0 if item.timer_wake else self._since_timer_wake + 1
        if not item.timer_wake and item.atespace in self._lanes:
            self._lanes.move_to_end(item.atespace)

    def _count(self, item: T, delta: int) -> None:
        if item.bounded:
            self._bounded_total += delta
            self._bounded[item.atespace] += delta
            if not self._bounded[item.atespace]:
                del self._bounded[item.atespace]

    def oldest(self) -> T | None:
        return next(iter(self._arrivals), None)

    def __iter__(self) -> Iterator[T]:
        """In the order of service."""
        timer_wakes, since_timer_wake = iter(self._timer_wakes), self._since_timer_wake
        for item in self._round_robin():
            if (
                since_timer_wake >= TIMER_WAKE_SHARE - 1
                and (timer_wake := next(timer_wakes, None)) is not None
            ):
                yield timer_wake
                since_timer_wake = 0
            yield item
            since_timer_wake += 1
        yield from timer_wakes

    def _round_robin(self) -> Iterator[T]:
        begun: deque[Iterator[tuple[int, int, T]]] = deque()
        for lane in self._lanes.values():
            begun.append(iter(lane))
            yield next(begun[-1])[2]
        while begun:
            if (row := next(begun[0], None)) is None:
                begun.popleft()
            else:
                begun.rotate(-1)
                yield row[2]
