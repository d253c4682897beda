"""What recent model calls showed: how long they take, and which output limit a model accepts. No I/O."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from substrate.proxy.outbound.models.budget import Accepted

Value = TypeVar("Value")

REMEMBERED = 65_536
LATEST_WEIGHT = 0.3


class History:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds: OrderedDict[str, float] = OrderedDict()  # Moving averages, by actor and by Model.
        self._limits: OrderedDict[str, Accepted] = OrderedDict()

    @contextmanager
    def waiting(self, actor: str, model: str, expect_idle: Callable[[str, float], None]) -> Iterator[None]:
        """Time a call, and expect its actor to be idle for as long as its calls, or the Model's, take."""
        began = self._clock()
        if seconds := self._seconds.get(actor) or self._seconds.get(model):
            expect_idle(actor, seconds)
        try:
            yield
        finally:
            expect_idle(actor, 0)
        took = self._clock() - began
        for key in (actor, model):
            average = self._seconds.get(key, took)
            _remember(self._seconds, key, average + LATEST_WEIGHT * (took - average))

    def accepted(self, key: str) -> Accepted | None:
        return self._limits.get(key)

    def record_accepted(self, key: str, limit: Accepted) -> None:
        _remember(self._limits, key, limit)


def _remember(recent: OrderedDict[str, Value], key: str, value: Value) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > REMEMBERED:
        recent.popitem(last=False)
