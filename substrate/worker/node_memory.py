"""Measures the node's memory, gives a worker its share, and chooses the actor to kill when it runs out."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

RESERVE_BYTES = 512 << 20
LEAST_SHARE = 256 << 20
CGROUP = Path("/sys/fs/cgroup")
# The files of a container's limit and its use, and the uses that the kernel cannot drop: v2, then v1.
_CONTAINER_FILES = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)

Key = TypeVar("Key")


class NodeMemory(NamedTuple):
    total: int
    available: int

    @property
    def is_short(self) -> bool:
        return self.available < min(RESERVE_BYTES, self.total // 10)

    def share(self, budget: int, used: int, workers: int) -> int:
        """What a worker that holds `used` may fill now. It shrinks well before the node is short."""
        free = self.available - min(3 * RESERVE_BYTES, self.total // 5)
        # Any one worker may take what is free, and all of them give back a part of what is missing.
        return min(budget, max(used + max(free, free // workers), LEAST_SHARE))


class MemoryUse(NamedTuple):
    used: int
    requested: int


def node_memory() -> NodeMemory:
    """The machine's memory, or the container's where that is less."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for limit_file, stat_file, kinds in _CONTAINER_FILES:
        with suppress(OSError, ValueError):  # No such cgroup, or "max".
            limit = int((CGROUP / limit_file).read_text())
            uses = dict(map(str.split, (CGROUP / stat_file).read_text().splitlines()))
            total = min(total, limit)
            available = min(available, limit - sum(int(uses.get(kind, 0)) for kind in kinds))
    return NodeMemory(total, available)


def choose_victim(uses: Mapping[Key, MemoryUse], budget: int) -> Key | None:
    """The actor furthest over its memory request, or None if there is none or the worker is within budget."""
    if sum(use.used for use in uses.values()) <= budget:
        return None
    victim, use = max(uses.items(), key=lambda item: item[1].used - item[1].requested)
    return victim if use.used > use.requested else None
