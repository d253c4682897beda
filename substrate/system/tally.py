"""Counts what is in progress, by key."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


class Tally(dict[K, int]):
    """Counts by key. A key is dropped at zero, so `key in tally` says whether it is in use."""

    def add(self, key: K, amount: int = 1) -> None:
        if count := self.get(key, 0) + amount:
            self[key] = count
        else:
            self.pop(key, None)

    def remove(self, key: K, amount: int = 1) -> None:
        self.add(key, -amount)

    @contextmanager
    def counting(self, key: K) -> Iterator[None]:
        """Count the key once for the length of the block."""
        self.add(key)
        try:
            yield
        finally:
            self.add(key, -1)
