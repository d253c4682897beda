"""Decides from the wake queue when to ask for more nodes. No I/O and no clock."""

from __future__ import annotations

import math

LONG_SECONDS = 5  # The queue has not been empty for this long,
SLOW_SECONDS = 1  # and its first has waited this long.
CALM_SECONDS = 10
ASK_AGAIN_SECONDS = 60


def residents_on_node(max_residents: int, memory: float, resident_memory: float) -> int:
    """How many actors a node with this cap and memory holds, if each uses `resident_memory`."""
    return max(min(max_residents, int(memory / resident_memory)), 1) if resident_memory else max_residents


class Growth:
    def __init__(self) -> None:
        self._empty_at: float | None = None
        self._long_at = -math.inf
        self._asked_at: float | None = None

    def observe(self, now: float, waiting: int, oldest_wait: float, nodes: int, on_node: int) -> int | None:
        """How many more nodes to ask for: 0 to give the request up, and None to leave it as it is.

        `waiting` actors have no room on any worker, and a node has room for `on_node`. Residents that wait
        for a slot do not count: they stay on their worker, so a new node would not help them.
        """
        if not waiting or self._empty_at is None:
            self._empty_at = now
        if now - self._empty_at >= LONG_SECONDS and oldest_wait >= SLOW_SECONDS:
            self._long_at = now
            if self._asked_at is None or now - self._asked_at >= ASK_AGAIN_SECONDS:
                self._asked_at = now
                # Actors take turns, so the queue overstates the need. One step at most doubles the cluster.
                return min(math.ceil(waiting / on_node), max(nodes, 1))
        elif self._asked_at is not None and now - self._long_at >= CALM_SECONDS:
            self._asked_at = None
            return 0
        return None
