"""Decides which idle nodes to empty, so that Ray's autoscaler can remove them. No I/O and no clock."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from scheduler import Stats, WorkerView
from substrate.cluster.autoscaling import SLOW_SECONDS
from substrate.cluster.driver_protocol import worker_prefix

FULLEST = 0.5  # The other nodes must hold everything with this share of their room, so that none is missed.
PAUSE_SECONDS = 30  # Between two nodes, or the timeout if that is shorter.


class IdleNodes:
    def __init__(self, timeout: float, floor: int) -> None:
        self.released: frozenset[str] = frozenset()  # They get no workers, for as long as Ray keeps them.
        self._timeout, self._floor = timeout, floor
        self._spare_since: dict[str, float] = {}
        self._next_at = 0.0

    def observe(
        self,
        now: float,
        stats: Stats,
        workers: Sequence[WorkerView],
        count: int,
        releasable: Collection[str],
        connected: Collection[str] = (),
    ) -> frozenset[str]:
        """The nodes to do without, out of the `releasable` ones. `count` includes those and all others.

        `connected` has the worker prefix of each node whose proxy holds a connection.
        """
        self.released &= frozenset(releasable)
        is_short = stats.queue_depth > 0 and stats.oldest_wait >= SLOW_SECONDS
        if is_short or (self.released and count - len(self.released) < self._floor):
            self.released, self._spare_since = frozenset(), {}
            return self.released

        on_node = {
            node: [view for view in workers if view.info.name.startswith(worker_prefix(node))]
            for node in releasable
            if node not in self.released
        }
        leaving = tuple(map(worker_prefix, self.released))
        serving = [v for v in workers if v.answering and not (v.draining or v.info.name.startswith(leaving))]
        self._spare_since = {
            node: self._spare_since.get(node, now)
            for node, own in on_node.items()
            if _is_spare(own, serving, stats)
        }
        due = [node for node, since in self._spare_since.items() if now - since >= self._timeout]
        is_settled = now >= self._next_at and not any(
            view.draining and view.resident_count for view in workers
        )
        if is_settled and count - len(self.released) > self._floor:
            idle = [
                node
                for node in due
                if worker_prefix(node) not in connected
                and all(view.frozen == view.resident_count for view in on_node[node])
            ]
            if idle:
                self.released |= {min(idle, key=lambda node: sum(view.memory_used for view in on_node[node]))}
                self._next_at = now + min(PAUSE_SECONDS, self._timeout)
        return self.released


def _is_spare(own: Sequence[WorkerView], serving: Sequence[WorkerView], stats: Stats) -> bool:
    """Whether the other nodes could easily do all the work, and run whatever this one can."""
    ids = {view.info.id for view in own}
    others = [view.info for view in serving if view.info.id not in ids]
    return (
        bool(own)
        and stats.memory_used <= FULLEST * sum(info.memory for info in others)
        and stats.residents <= FULLEST * sum(info.resident_limit for info in others)
        and stats.slots_used <= FULLEST * sum(info.slots for info in others)
        and all(
            any(view.info.offers <= info.offers and view.info.memory <= 1.1 * info.memory for info in others)
            for view in own
        )
    )
