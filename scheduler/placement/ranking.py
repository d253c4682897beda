"""A sorted index over items that change often, which sorts only when it is read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedList

T = TypeVar("T", bound=Hashable)
Key = tuple[float, ...]


class Ranking(Generic[T]):
    """Items by `key`, the greatest first, and the earliest added among equals. None leaves an item out."""

    def __init__(self, key: Callable[[T], Key | None]) -> None:
        self._key = key
        self._sorted: SortedList[tuple[Key, int, T]] = SortedList()
        self._rows: dict[T, tuple[Key | None, int]] = {}
        self._changed: dict[T, None] = {}
        self._serials = itertools.count(0, -1)

    def update(self, item: T) -> None:
        """Add the item, or note that its key may have changed."""
        self._changed[item] = None

    def remove(self, item: T) -> None:
        self._changed.pop(item, None)
        key, serial = self._rows.pop(item, (None, 0))
        if key is not None:
            self._sorted.remove((key, serial, item))

    def __iter__(self) -> Iterator[T]:
        for item in self._changed:
            old, serial = self._rows.get(item) or (None, next(self._serials))
            new = self._key(item)
            self._rows[item] = new, serial
            if new != old and old is not None:
                self._sorted.remove((old, serial, item))
            if new != old and new is not None:
                self._sorted.add((new, serial, item))
        self._changed.clear()
        return (item for _, _, item in reversed(self._sorted))
