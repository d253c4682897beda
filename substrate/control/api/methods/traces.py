"""The method that reads traces."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from substrate.control.api.methods.base import Context, Methods
from substrate.errors import InvalidArgument, NotFound
from substrate.model.names import check_name
from substrate.proto import control_pb2 as pb
from substrate.traces.reader import TraceReader
from substrate.traces.recorder import trace_of
from substrate.traces.spans import Spans

CHUNK_BYTES = 1 << 20


@dataclass
class TraceMethods(Methods):
    reader: TraceReader

    async def ReadTrace(self, request: pb.TraceRequest, context: Context) -> AsyncIterator[pb.Chunk]:
        ref, owner = request.actor, request.actor.id
        atespace, name = self.allowed_atespace(context, ref.atespace), check_name(ref.name)
        if min(request.after, request.previous) < 0:
            raise InvalidArgument("`after` and `previous` cannot be negative")
        if owner:
            with suppress(NotFound):  # The actor of a Task has the Task's trace.
                if own := trace_of(await self.actors.find(atespace, name, owner)):
                    owner = own.owner
        trace = await self.reader.find(atespace, name, owner, request.previous)
        spans = Spans(trace) if request.otlp else None
        async with aclosing(self.reader.read(trace, request.after, follow=request.follow)) as pieces:
            async for lines in pieces:
                for chunk in _chunks(await asyncio.to_thread(spans.of, lines) if spans else lines):
                    yield chunk
        for chunk in _chunks(spans.root() if spans else b""):
            yield chunk


def _chunks(data: bytes) -> Iterator[pb.Chunk]:
    return (pb.Chunk(data=data[start : start + CHUNK_BYTES]) for start in range(0, len(data), CHUNK_BYTES))
