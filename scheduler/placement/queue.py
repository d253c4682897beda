"""The order in which waiting actors get slots."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

TURN_SHARE = 4  # While others wait, one slot in this many goes to a turn.


class Queued(Protocol):
    atespace: str
    bounded: bool  # Counts toward the limit.
    turn: bool


T = TypeVar("T", bound=Queued)


class FairQueue(Generic[T]):
    """Round-robin between atespaces, first come first served within one. Turns have a lane of their own."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lanes: dict[str, dict[T, None]] = {}  # The least recently served first.
        self._turns: dict[T, None] = {}
        self._bounded: Counter[str] = Counter()
        self._bounded_total = 0
        self._length = 0
        self._since_turn = 0

    def __len__(self) -> int:
        return self._length

    @property
    def full(self) -> bool:
        return self._bounded_total >= self._limit

    def add(self, item: T) -> T | None:
        """Returns whoever is refused. When full, that is the newest of the atespace with the most waiting."""
        refused = None
        if item.bounded and self.full:
            greediest = max(self._bounded, key=self._bounded.__getitem__, default=item.atespace)
            if self._bounded[greediest] <= self._bounded[item.atespace] + 1:
                return item
            refused = next(other for other in reversed(self._lanes[greediest]) if other.bounded)
            self.remove(refused)
        (self._turns if item.turn else self._lanes.setdefault(item.atespace, {}))[item] = None
        self._count(item, 1)
        return refused

    def remove(self, item: T) -> None:
        lane = self._turns if item.turn else self._lanes[item.atespace]
        del lane[item]
        if not lane and not item.turn:
            del self._lanes[item.atespace]
        self._count(item, -1)

    def serve(self, item: T) -> None:
        """Remove it, and send its lane to the back."""
        self.remove(item)
        self._since_turn = 0 if item.turn else self._since_turn + 1
        if not item.turn and item.atespace in self._lanes:
            self._lanes[item.atespace] = self._lanes.pop(item.atespace)

    def _count(self, item: T, delta: int) -> None:
        self._length += delta
        if item.bounded:
            self._bounded_total += delta
            self._bounded[item.atespace] += delta
            if not self._bounded[item.atespace]:
                del self._bounded[item.atespace]

    def heads(self) -> list[T]:
        return [next(iter(lane)) for lane in (*self._lanes.values(), self._turns) if lane]

    def __iter__(self) -> Iterator[T]:
        """In the order of service."""
        turns, since_turn = iter(self._turns), self._since_turn
        for item in self._round_robin():
            if since_turn >= TURN_SHARE - 1 and (turn := next(turns, None)) is not None:
                yield turn
                since_turn = 0
            yield item
            since_turn += 1
        yield from turns

    def _round_robin(self) -> Iterator[T]:
        begun: deque[Iterator[T]] = deque()
        for lane in self._lanes.values():
            begun.append(iter(lane))
            yield next(begun[-1])
        while begun:
            if (item := next(begun[0], None)) is None:
                begun.popleft()
            else:
                begun.rotate(-1)
                yield item
