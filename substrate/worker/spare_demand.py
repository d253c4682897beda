"""Decides how many spare sandboxes of each kind a worker keeps, from its recent starts. No I/O."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

REMEMBERED_SECONDS = 60
BURST_SECONDS = 1  # Starts within this time are too close for their spares to be replaced in between.
MAX_SPARES, MAX_KINDS = 16, 64

Kind = TypeVar("Kind", bound=Hashable)


@dataclass
class _Burst:
    began: float
    starts: int = 0


@dataclass
class _History:
    size: int  # The memory that one spare takes.
    bursts: deque[_Burst] = field(default_factory=deque)

    def wanted(self) -> int:
        """The size of the second largest burst: demand that came only once is not expected again."""
        return sorted([0, 0, *(burst.starts for burst in self.bursts)])[-2]


class SpareDemand(Generic[Kind]):
    def __init__(self, usual: Kind, size: int) -> None:
        """One spare of the `usual` kind, which takes `size` bytes, is wanted even if nothing starts."""
        self._usual = usual
        self._histories = {usual: _History(size)}  # The least recently started comes first.

    def record(self, kind: Kind, size: int, now: float) -> None:
        history = self._histories[kind] = self._histories.pop(kind, _History(size))
        if not history.bursts or now >= history.bursts[-1].began + BURST_SECONDS:
            history.bursts.append(_Burst(now))
        history.bursts[-1].starts += 1
        if len(self._histories) > MAX_KINDS:
            self.forget(next(each for each in self._histories if each != self._usual))

    def forget(self, kind: Kind) -> None:
        """Want none of this kind until it is started again."""
        self._histories.pop(kind, None)

    def plan(self, memory: int, now: float) -> Counter[Kind]:
        """The spares to keep in `memory` bytes. Each kind gets its first before any gets a second."""
        wanted = {}
        for kind, history in reversed(list(self._histories.items())):
            while history.bursts and history.bursts[0].began < now - REMEMBERED_SECONDS:
                history.bursts.popleft()
            if history.bursts or kind == self._usual:
                wanted[kind] = max(history.wanted(), kind == self._usual)
            else:
                self.forget(kind)
        planned: Counter[Kind] = Counter()
        for turn in range(min(max(wanted.values(), default=0), MAX_SPARES)):
            for kind, count in wanted.items():
                if count > turn and (size := self._histories[kind].size) <= memory:
                    planned[kind] += 1
                    memory -= size
                    if planned.total() == MAX_SPARES:
                        return planned
        return planned
