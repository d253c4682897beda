"""Keeps traces' new lines in memory, and stores them in batches.

A batch is one object in the store, and then one write to Redis, which commits it. Lines get their numbers
only then, and readers see only committed lines, so a number never stands for two lines. Where lines are
lost, to a full buffer or with a server, the trace gets a line of the kind "gap".
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from redis.exceptions import RedisError

from snapshot import ObjectStore, SnapshotError
from substrate.errors import Error
from substrate.traces.buffer import LineBuffer
from substrate.traces.index import TraceIndex
from substrate.traces.lines import Line, encode, pack
from substrate.traces.segments import Head, Page, Segment, TraceId, object_key

log = logging.getLogger(__name__)

FLUSH_SECONDS, MARK_SECONDS, RETRY_SECONDS, STOP_SECONDS = 2.0, 0.1, 1.0, 15.0
FLUSH_BYTES = 4 << 20
BATCH_TRACES = 2000
SERVER_LOST = "a server stopped before it had stored its last lines"
OUTAGES = (RedisError, OSError, SnapshotError, Error)


class TraceWriter(LineBuffer):
    def __init__(self, index: TraceIndex, store: ObjectStore, key: bytes) -> None:
        super().__init__()
        self._index, self._store, self._key = index, store, key
        self._uncommitted: dict[TraceId, Head] | None = None  # The heads of `_taken`, once the store has it.
        self._unmarked: set[TraceId] = set()  # Redis may not know that these have unsaved lines.
        self._watchers: dict[TraceId, set[asyncio.Event]] = {}
        self._when_stored: list[Callable[[], None]] = []
        self._due = asyncio.Event()
        self._flushing, self._marking = asyncio.Lock(), asyncio.Lock()

    async def take_over(self) -> None:
        for trace in await self._index.take_over():
            self._append(trace, Line(time.time(), "gap", encode({"reason": SERVER_LOST})))
            lines = self._pending[trace]
            lines.insert(0, lines.pop())
            lines[0].time = min(line.time for line in lines)

    def when_stored(self, callback: Callable[[], None]) -> None:
        """Call this once every line that has been added so far is stored."""
        self._when_stored.append(callback)
        self._added.set()

    def _append(self, trace: TraceId, line: Line) -> None:
        if trace not in self._pending:
            self._unmarked.add(trace)
        super()._append(trace, line)
        if self.unsaved_bytes >= FLUSH_BYTES:
            self._due.set()
        for watcher in self._watchers.get(trace, ()):
            watcher.set()

    @contextmanager
    def watching(self, trace: TraceId) -> Iterator[asyncio.Event]:
        """An event that is set by each new line of the trace."""
        watchers = self._watchers.setdefault(trace, set())
        watchers.add(added := asyncio.Event())
        try:
            yield added
        finally:
            watchers.remove(added)
            if not watchers:
                del self._watchers[trace]

    def has_unsaved(self, atespace: str, name: str) -> bool:
        return any(trace[:2] == (atespace, name) for batch in (self._pending, self._taken) for trace in batch)

    async def keep_flushing(self) -> None:
        while await self._added.wait():
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_SECONDS):
                    await self._due.wait()
            self._added.clear()
            self._due.clear()
            try:
                await self.flush()
            except OUTAGES as error:
                log.warning("traces could not be stored yet: %s", str(error) or "Redis does not answer")
                await asyncio.sleep(RETRY_SECONDS)
            finally:
                if self._pending or self._taken:
                    self._added.set()

    async def keep_marking(self) -> None:
        """Tell Redis which traces have unsaved lines, so that the next leader can mark their loss."""
        while await self._to_mark.wait():
            self._to_mark.clear()
            try:
                await self._mark()
            except OUTAGES:  # The scheduler reports an outage of Redis.
                self._to_mark.set()
            await asyncio.sleep(MARK_SECONDS)

    async def stop(self) -> None:
        try:
            async with asyncio.timeout(STOP_SECONDS):
                await self._mark()
                await self.flush()
        except OUTAGES as error:
            log.warning("the last lines of traces were not stored: %s", str(error) or "time ran out")

    async def flush(self) -> None:
        """Store every line that has been added so far. After a failure they are kept for the next try."""
        async with self._flushing:
            try:
                if self._taken:
                    await self._store_taken()
                # In order, so that a fork's line is never numbered before its parent's position.
                waiting, due = list(self._pending), len(self._when_stored)
                for start in range(0, len(waiting), BATCH_TRACES):
                    for trace in waiting[start : start + BATCH_TRACES]:
                        self._taken[trace] = self._take(trace)
                    await self._store_taken()
            except OUTAGES:
                self.counts["failures"] += 1
                raise
            for callback in self._when_stored[:due]:
                callback()
            del self._when_stored[:due]

    async def _mark(self) -> None:
        async with self._marking:
            traces, self._unmarked = self._unmarked, set()
            try:
                await self._index.mark_unsaved(traces)
            except BaseException:
                self._unmarked |= traces
                raise

    async def _store_taken(self) -> None:
        # A commit that failed may have happened, so it is repeated as it was, and not built again.
        if self._uncommitted is None:
            heads = await self._heads()
            self.counts["bytes"] += await asyncio.to_thread(self._put, dict(self._taken), heads)
            self._uncommitted = {trace: head for trace, head in heads.items() if head.last_seq}
        async with self._marking:
            await self._index.commit(self._uncommitted, self._taken.keys() - self._pending.keys())
            self._unmarked -= self._taken.keys() - self._pending.keys()
        self._free(self._taken)
        self._taken, self._uncommitted = {}, None

    async def _heads(self) -> dict[TraceId, Head]:
        traces = list(self._taken)
        found = dict(zip(traces, await self._index.heads(traces), strict=True))
        names = [trace[:2] for trace, head in found.items() if head is None]
        latest = dict(zip(names, await self._index.latest_owners(names), strict=True))
        heads = {}
        for trace, head in found.items():
            if head is None:
                head, latest[trace[:2]] = Head(Page(), latest[trace[:2]]), trace.owner
            heads[trace] = head
        return heads

    def _put(self, batch: dict[TraceId, list[Line]], heads: dict[TraceId, Head]) -> int:
        segment = Segment(self._key, time.time())
        pack(segment, batch, heads)
        if segment.data:
            self._store.put(object_key(segment.name), bytes(segment.data))
        return len(segment.data)
