"""The methods that end a job's command, and read what it left in a checkpoint."""

from __future__ import annotations

import asyncio
import os
import tarfile
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from scheduler import RamNotSaved
from snapshot import Repository
from snapshot.stored_files import NotStored, StoredFiles
from substrate.control.actors import stored_reads
from substrate.control.actors.actors import WAKE_TO_TERMINATE_SECONDS
from substrate.control.api.methods.base import Context, Methods
from substrate.control.workers.fleet import GRACE_SECONDS
from substrate.errors import InvalidArgument, NotFound, Timeout
from substrate.model import actor_status
from substrate.proto import control_pb2 as pb


@dataclass
class JobMethods(Methods):
    repository: Repository

    async def EndCommand(self, request: pb.Ref, context: Context) -> pb.Empty:
        actor = await self.allowed_actor(context, request)
        if actor_status.exit_code(actor) is not None:
            return pb.Empty()
        ending = {"op": "terminate", "grace": GRACE_SECONDS, "kill": True}
        try:
            async with (
                asyncio.timeout(WAKE_TO_TERMINATE_SECONDS + GRACE_SECONDS),
                self.actors.open(actor, ending, pin=True) as (stream, _),
            ):
                stream.write_eof()
                await stream.read()
        except TimeoutError:
            raise Timeout(f"the command of actor {actor} could not be ended in time") from None
        with suppress(RamNotSaved):  # The exit code is stored with its files all the same.
            await self.scheduler.suspend(actor.id, explicit=False)
        return pb.Empty()

    async def ListCheckpointFiles(self, request: pb.CheckpointFiles, context: Context) -> pb.StoredPaths:
        files, paths = await self._open(request, context), pb.StoredPaths()
        for name, path in request.paths.items():
            try:
                files.find(os.fsencode(path))
                paths.found.append(name)
            except NotStored:
                paths.elsewhere.append(name)
            except OSError:
                pass
        return paths

    async def ReadCheckpointFiles(
        self, request: pb.CheckpointFiles, context: Context
    ) -> AsyncIterator[pb.Chunk]:
        files = await self._open(request, context)
        if not request.folder and len(request.paths) != 1:
            raise InvalidArgument("give one path, or the name of a folder to pack them in")
        try:
            if request.folder:
                top = tarfile.TarInfo(request.folder)
                top.type, top.mode = tarfile.DIRTYPE, 0o755
                yield pb.Chunk(data=top.tobuf(tarfile.PAX_FORMAT))
            for name, path in sorted(request.paths.items()):
                member = request.folder and os.path.normpath(f"{request.folder}/{name}")
                async for data in stored_reads.read(files, path, archive=bool(member), member=member):
                    yield pb.Chunk(data=data)
            if request.folder:
                yield pb.Chunk(data=stored_reads.END_OF_ARCHIVE)
        except NotStored:
            raise InvalidArgument(f"a checkpoint's files lie within {', '.join(files.mounts)}") from None

    async def _open(self, request: pb.CheckpointFiles, context: Context) -> StoredFiles:
        actor = await self.allowed_actor(context, request.actor)
        if all(kept.snapshot != request.checkpoint for kept in actor.checkpoints):
            raise NotFound(f"{request.checkpoint[:80]!r} is not a checkpoint of {actor}")
        return await StoredFiles.open(self.repository, request.checkpoint)
