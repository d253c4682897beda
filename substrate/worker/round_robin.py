"""A queue that serves atespaces in turn, and each one's items in the order of a key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from sortedcontainers import SortedKeyList


class InAtespace(Protocol):
    atespace: str


T = TypeVar("T", bound=InAtespace)
Key = tuple[float, ...]


class RoundRobin(Generic[T]):
    """An item's key must not change while it is queued."""

    def __init__(self, key: Callable[[T], Key]) -> None:
        self._key = key
        self._lanes: dict[str, SortedKeyList[T, Key]] = {}  # The least recently served first.
        self._arrivals: dict[T, None] = {}

    def __len__(self) -> int:
        return len(self._arrivals)

    def add(self, item: T) -> None:
        if item.atespace not in self._lanes:
            self._lanes[item.atespace] = SortedKeyList(key=self._key)
        self._lanes[item.atespace].add(item)
        self._arrivals[item] = None

    def remove(self, item: T) -> None:
        del self._arrivals[item]
        (lane := self._lanes[item.atespace]).remove(item)
        if not lane:
            del self._lanes[item.atespace]

    def next(self) -> T:
        """The item to serve. Its atespace goes to the back, and the caller removes it."""
        atespace = next(iter(self._lanes))
        lane = self._lanes[atespace] = self._lanes.pop(atespace)
        return lane[0]

    def first_of(self, atespace: str) -> T | None:
        return self._lanes[atespace][0] if atespace in self._lanes else None

    def firsts(self) -> list[T]:
        """The first item of each atespace."""
        return [lane[0] for lane in self._lanes.values()]

    def longest_waiting(self) -> T:
        return next(iter(self._arrivals))
