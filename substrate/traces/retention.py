"""Deletes traces' lines once they are older than the retention period, and checks those that remain."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from snapshot import ObjectStore
from substrate.errors import Corrupt
from substrate.proto import control_pb2 as pb
from substrate.storage import keys
from substrate.storage.moment import LoggedKey
from substrate.traces.index import TraceIndex
from substrate.traces.reader import TraceReader
from substrate.traces.segments import FOLDER, object_key, segment_named, written_at
from substrate.traces.writer import OUTAGES

CLOCK_SLACK_SECONDS = 60  # Between the server that wrote a segment and the one that took a backup.
POLL_SECONDS, PERIOD_SECONDS = 300, 6 * 3600
_BATCH = 1000
_LISTED = 100_000  # The segments whose sizes a check keeps in memory. It reads the frames of the others.


@dataclass
class Retention:
    redis: Any
    index: TraceIndex
    reader: TraceReader
    store: ObjectStore
    seconds: float
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def keep_collecting(self, refusal: Callable[[], Awaitable[str | None]]) -> None:
        """`refusal` says why the records cannot be trusted with a deletion: they may lack a backup."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(*OUTAGES):  # Others report an outage.
                is_due = time.time() - self.seconds - await self.index.expired_before() >= PERIOD_SECONDS
                if is_due and not await refusal():
                    await self.collect()

    async def collect(self) -> int:
        """Forget expired lines, and delete their segments unless a backup names them. Returns how many."""
        async with self._one_at_a_time:
            return await self._collect()

    async def _collect(self) -> int:
        cutoff = max(time.time() - self.seconds, await self.index.expired_before())
        state = LoggedKey(self.redis, keys.TRACE_STATE)
        await state.write("HSET", "expired", cutoff)
        kept = await self._kept_by_backups()
        await state.write("HSET", "deleted", cutoff)
        async for heads in self.index.pages():
            # One that may still grow keeps its head, and so its numbering.
            await self.index.remove(
                {
                    trace: head
                    for trace, head in heads.items()
                    if head.ended and written_at(head.page.frames[-1].segment) < cutoff
                }
            )
        return await asyncio.to_thread(self._delete, cutoff, kept)

    async def _kept_by_backups(self) -> list[tuple[float, float]]:
        """For each backup, the period of the segments that its records may name.

        It starts at what had been deleted when a collection first saw the backup.
        """
        batch = self.redis.pipeline().hgetall(keys.BACKUPS).hgetall(keys.TRACE_BACKUPS)
        backups, known, deleted = await batch.hget(keys.TRACE_STATE, "deleted").execute()
        starts = {name: known.get(name, deleted or 0) for name in backups}
        stored = LoggedKey(self.redis, keys.TRACE_BACKUPS)
        await stored.write_pairs("HSET", starts.items())
        for dropped in known.keys() - backups.keys():
            await stored.write("HDEL", dropped)
        return [(float(starts[name]), float(at) + CLOCK_SLACK_SECONDS) for name, at in backups.items()]

    def _delete(self, cutoff: float, kept: list[tuple[float, float]]) -> int:
        unwanted = (
            found.key
            for found in self.store.list(FOLDER)
            if (segment := segment_named(found.key))
            and (at := written_at(segment)) < cutoff
            and not any(start <= at <= end for start, end in kept)
        )
        count = 0
        while batch := list(itertools.islice(unwanted, _BATCH)):
            self.store.delete(batch)
            count += len(batch)
        return count

    async def check(self, read_data: bool) -> AsyncIterator[pb.Damage]:
        listed = itertools.islice(self.store.list(FOLDER), _LISTED)
        sizes = await asyncio.to_thread(lambda: {found.key: found.size for found in listed})
        async for heads in self.index.pages():
            for trace, head in heads.items():
                key = FOLDER
                try:
                    for frame in (await self.reader.frames(trace, head))[1]:
                        key = object_key(frame.segment)
                        if read_data or sizes.get(key, 0) < frame.offset + frame.length:
                            await self.reader.content(trace, frame)
                except Corrupt as error:
                    affects = f"trace {trace.atespace}/{trace.name}"
                    yield pb.Damage(object=key, problem=str(error), affects=affects)
