"""Finds a trace, and reads its lines from the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

import msgspec

from snapshot import ObjectStore
from snapshot.threads import TRANSFER, in_thread
from substrate.errors import NotFound
from substrate.traces.index import TraceIndex
from substrate.traces.lines import Line, encode, render
from substrate.traces.segments import Frame, Head, Page, TraceId, object_key, unseal, written_at
from substrate.traces.writer import TraceWriter

FOLLOW_SECONDS = 0.25  # Lines that come within this are stored and sent together.
_READS_AT_ONCE = 4


class TraceReader:
    def __init__(self, index: TraceIndex, store: ObjectStore, key: bytes, writer: TraceWriter) -> None:
        self._index, self._store, self._key, self._writer = index, store, key, writer

    async def find(self, atespace: str, name: str, owner: str, previous: int) -> TraceId:
        """The trace with this owner, or else the name's latest; or the one `previous` places before it."""
        await self._flush(atespace, name)
        owner = owner or (await self._index.latest_owners([(atespace, name)]))[0]
        for _ in range(previous + 1):
            trace = TraceId(atespace, name, owner)
            if not (head := (await self._index.heads([trace]))[0]):
                raise NotFound(
                    f'"{name}" has no {"such earlier " * bool(previous)}trace in atespace "{atespace}": '
                    "only Tasks and actors with `trace` have one, until it expires"
                )
            owner = head.previous
        return trace

    async def read(self, trace: TraceId, after: int = 0, *, follow: bool = False) -> AsyncGenerator[bytes]:
        """Whole lines whose `seq` is above `after`. With `follow`, also new ones, until the owner ends."""
        with self._writer.watching(trace) as added:
            while True:
                added.clear()
                await self._flush(trace.atespace, trace.name)
                if not (head := (await self._index.heads([trace]))[0]):
                    return
                async for lines in self._lines(trace, head, after):
                    yield lines
                if head.ended or not follow:
                    return
                after = max(after, head.last_seq)
                await added.wait()
                await asyncio.sleep(FOLLOW_SECONDS)

    async def frames(self, trace: TraceId, head: Head, after: int = 0) -> tuple[Frame | None, list[Frame]]:
        """Of the frames with lines above `after`: the last expired one, and the others, oldest first."""
        expired_before = await self._index.expired_before()
        page, found = head.page, list[Frame]()
        while True:
            for frame in [*reversed(page.frames), page.older]:
                if frame is None or frame.last_seq <= after:
                    return None, found[::-1]
                if written_at(frame.segment) < expired_before:
                    return frame, found[::-1]
                if frame is page.older:
                    page = msgspec.msgpack.decode(await self.content(trace, frame), type=Page)
                else:
                    found.append(frame)

    async def content(self, trace: TraceId, frame: Frame) -> bytes:
        def read() -> bytes:
            sealed = self._store.get(object_key(frame.segment), frame.offset, frame.length)
            return unseal(self._key, trace, frame, sealed)

        return await in_thread(TRANSFER, read)

    async def _lines(self, trace: TraceId, head: Head, after: int) -> AsyncIterator[bytes]:
        expired, frames = await self.frames(trace, head, after)
        if expired:
            fields = encode({"reason": "these lines have expired", "lines": expired.last_seq - after})
            yield render(Line(written_at(expired.segment), "gap", fields, seq=(after := expired.last_seq)))
        for start in range(0, len(frames), _READS_AT_ONCE):
            some = frames[start : start + _READS_AT_ONCE]
            contents = await asyncio.gather(*(self.content(trace, frame) for frame in some))
            for frame, lines in zip(some, contents, strict=True):
                if frame is frames[0]:
                    lines = b"".join(lines.splitlines(keepends=True)[after - frame.last_seq :])
                yield lines

    async def _flush(self, atespace: str, name: str) -> None:
        if self._writer.has_unsaved(atespace, name):
            await self._writer.flush()
