"""The method that reads an actor's log."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

import scheduler
import snapshot
from scheduler import ActivationId, Actor, State
from snapshot import Repository
from snapshot.stored_files import log_sizes, read_log
from substrate.control.api.methods.base import Context, Methods
from substrate.control.workers.links import WorkerLinks
from substrate.control.workers.log_followers import LogFollowers
from substrate.model import actor_status
from substrate.proto import control_pb2 as pb
from substrate.protocol.messages import LogPiece, ReadLog
from substrate.worker.sandbox import log_files

FOLLOW_SECONDS = 0.2


@dataclass
class LogMethods(Methods):
    repository: Repository
    links: WorkerLinks
    log_followers: LogFollowers

    async def ReadLogs(self, request: pb.LogsRequest, context: Context) -> AsyncIterator[pb.Chunk]:
        actor = await self.allowed_actor(context, request.actor)
        with self.log_followers.track(actor.id):
            try:
                offset = (
                    await self._tail_offset(actor, request.tail)
                    if request.HasField("tail")
                    else request.offset
                )
                async for chunk in self._log_chunks(actor, offset, follow=request.follow):
                    yield chunk
            except scheduler.NotFound:
                if not request.follow:  # A followed log ends with its actor; any other would be cut short.
                    raise

    async def _tail_offset(self, actor: Actor, lines: int) -> int:
        """Where the log's last lines begin."""
        end, kept = 0, bytearray()
        while (
            len(kept) <= log_files.MAX_SEGMENTS * log_files.SEGMENT_BYTES
        ):  # It may grow as fast as we read.
            start, data = await self._read_log(actor, end)
            if not data:
                break
            end = start + len(data)
            kept += data
        return end - len(kept) + log_files.start_of_tail(kept, lines)

    async def _log_chunks(self, actor: Actor, offset: int, *, follow: bool) -> AsyncIterator[pb.Chunk]:
        finished_snapshot, incarnation = None, actor.incarnation
        while True:
            if actor.incarnation != incarnation:  # The log went back with the rest of its state.
                incarnation, offset = actor.incarnation, min(offset, await self._stored_log_end(actor))
            if actor.state is not State.SUSPENDED or actor.snapshot != finished_snapshot:
                start, data = await self._read_log(actor, offset)
                if data:
                    offset = start + len(data)
                    yield pb.Chunk(data=data, end=offset)
                    actor = await self.scheduler.get_by_id(actor.id)
                    continue
                finished_snapshot = actor.snapshot if actor.state is State.SUSPENDED else None
            if not follow or actor_status.exit_code(actor) is not None:
                return
            await asyncio.sleep(FOLLOW_SECONDS)
            actor = await self.scheduler.get_by_id(actor.id)

    async def _read_log(self, actor: Actor, offset: int) -> tuple[int, bytes]:
        if actor.worker and actor.state is not State.RESUMING:
            with suppress(scheduler.Gone, scheduler.Unreachable):
                command = ReadLog(ActivationId(actor.worker, actor.id, actor.epoch), offset)
                piece = await self.links.call(actor.worker, command, LogPiece)
                return piece.offset, piece.data
        while stored := (await self.scheduler.get_by_id(actor.id)).snapshot:
            try:
                if not (found := log_files.locate(await log_sizes(self.repository, stored), offset)):
                    break
                name, start = found
                return int(name) + start, await anext(read_log(self.repository, stored, name, start), b"")
            except snapshot.Corrupt:
                if (await self.scheduler.get_by_id(actor.id)).snapshot == stored:
                    raise  # Otherwise it was only superseded and collected while we read.
        return offset, b""

    async def _stored_log_end(self, actor: Actor) -> int:
        sizes = await log_sizes(self.repository, actor.snapshot) if actor.snapshot else {}
        return max((int(name) + size for name, size in sizes.items()), default=0)
