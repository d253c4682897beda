"""Limits how many saves, restores and creates a worker runs at once.

More than the cores can run finish no sooner, and starve everything else. Jobs wait in lanes by size, so a
small one never queues behind a huge one. Nothing gets past a full lane by waiting. A permit comes free early
only if its holder makes no progress, or proves slow and finds room in a later lane.
"""

from __future__ import annotations

import asyncio
import math
import os
from bisect import bisect_left
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

TINY_BYTES = 64 << 20  # Only `python` actors are below it: gVisor's own state costs as much.
_LANE_LIMITS = (TINY_BYTES, 512 << 20, math.inf)
_TINY_PER_SMALL = 4
_FIRST_FOR_SLOW = 2  # The lanes before it take no slow job, since ordinary wakes wait there.
REVIEW_SECONDS, SLOW_SECONDS = 0.25, 1.0
_STALLED_REVIEWS = 3

Progress = Callable[[], bool]  # Whether the job has worked since the last call, or is waiting for a core.


def image_bytes(ram_dir: Path | None) -> int:
    return sum(file.stat().st_size for file in os.scandir(ram_dir)) if ram_dir else 0


@dataclass(eq=False)
class _Job:
    progress: Progress
    lane: _Lane | None  # None once it has given up its permit.
    admitted_at: float = 0.0
    stalled_reviews: int = 0


@dataclass(eq=False)
class _Lane:
    width: int
    running: list[_Job] = field(default_factory=list)
    waiting: deque[tuple[_Job, asyncio.Future[None]]] = field(default_factory=deque)

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.width


class Admission:
    """Hands out permits for sandbox operations, in separate lanes by size."""

    def __init__(self, width: int) -> None:
        """`width` jobs of one size run at once."""
        # No size maps to the last lane. It takes the slow jobs of the others.
        self._lanes = [_Lane(_TINY_PER_SMALL * width), *(_Lane(width) for _ in _LANE_LIMITS)]
        self._review_timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def permit(self, size: int, progress: Progress) -> AsyncIterator[None]:
        """Wait for a permit to handle about `size` bytes."""
        lane, loop = self._lanes[bisect_left(_LANE_LIMITS, size)], asyncio.get_running_loop()
        job, admitted = _Job(progress, None), loop.create_future()
        lane.waiting.append((job, admitted))
        try:
            self._admit(lane)
            await admitted
            yield
        finally:
            admitted.cancel()
            self._release(job)

    def _admit(self, lane: _Lane) -> None:
        loop = asyncio.get_running_loop()
        while lane.waiting and lane.has_room:
            job, admitted = lane.waiting.popleft()
            if not admitted.cancelled():
                job.lane, job.admitted_at = lane, loop.time()
                lane.running.append(job)
                admitted.set_result(None)
        if lane.waiting and not self._review_timer:
            self._review_timer = loop.call_later(REVIEW_SECONDS, self._review)

    def _release(self, job: _Job) -> None:
        if lane := job.lane:
            job.lane = None
            lane.running.remove(job)
            self._admit(lane)

    def _review(self) -> None:
        """Re-examine the running jobs periodically, for as long as others wait."""
        self._review_timer, now = None, asyncio.get_running_loop().time()
        for index, lane in enumerate(self._lanes):
            for job in list(lane.running):
                job.stalled_reviews = 0 if job.progress() else job.stalled_reviews + 1
                if job.stalled_reviews >= _STALLED_REVIEWS:
                    self._release(job)
                elif lane.waiting and now - job.admitted_at >= SLOW_SECONDS:
                    self._move(job, self._lanes[max(index + 1, _FIRST_FOR_SLOW) :])
            self._admit(lane)

    def _move(self, job: _Job, later: list[_Lane]) -> None:
        """Move a job to the last later lane with room, which leaves the others free for their own."""
        if lane := next((lane for lane in reversed(later) if lane.has_room), None):
            self._release(job)
            job.lane = lane
            lane.running.append(job)
