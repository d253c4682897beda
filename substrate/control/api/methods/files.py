"""The methods that move files."""

from __future__ import annotations

import posixpath
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any

import scheduler
import snapshot
from scheduler import Actor, State
from snapshot import Repository
from snapshot.stored_files import NotStored, StoredFiles
from substrate import errors
from substrate.control.actors import stored_reads
from substrate.control.api.methods.base import Context, StreamMethods, feeding, first_of, seen_rollbacks
from substrate.control.streams.processes import read_output, send_input, start_request
from substrate.errors import (
    ROLLBACKS_KEY,
    ConnectionLost,
    Incompatible,
    InvalidArgument,
    Missing,
    Unavailable,
)
from substrate.guest.archive import MISSING
from substrate.model import actor_status, specs
from substrate.model.error_mapping import as_user_error
from substrate.net.session import Stream
from substrate.proto import control_pb2 as pb
from substrate.worker.sandbox.gvisor.layout import PYTHON, TOOLS

# How a wake fails on the leader, and how a peer hears of that.
_FAILED_WAKES = (
    *(scheduler.StartFailed, scheduler.NoCapacity, scheduler.Timeout),
    *(errors.StartFailed, errors.NoCapacity, errors.Timeout, errors.Corrupt, errors.ImageError),
)
_ARCHIVERS_ENV = {
    "LC_ALL": "C",
    "LD_PRELOAD": "",
    # Or malloc unmaps each chunk's memory, and mapping it again is slow in a sandbox.
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={4 << 20}:glibc.malloc.trim_threshold={16 << 20}",
}


@dataclass
class FileMethods(StreamMethods):
    repository: Repository

    async def ReadFile(self, request: pb.FileRequest, context: Context) -> AsyncIterator[pb.Chunk]:
        actor = await self.allowed_actor(context, request.actor)
        guest_request = _request(request, writing=False)
        if actor.kind == specs.PYTHON:  # Its guest serves only calls.
            if actor.state is not State.SUSPENDED:
                await self.scheduler.checkpoint(actor.id, keep=False)
            chunks = self._read_stored(context, actor, request, None)
        else:
            chunks = self._read_live(context, actor, request, guest_request)
        async with aclosing(chunks):
            async for data in chunks:
                yield pb.Chunk(data=data)

    async def _read_live(
        self, context: Context, actor: Actor, request: pb.FileRequest, guest_request: dict[str, Any]
    ) -> AsyncGenerator[bytes, None]:
        first = {"op": "pack_file", "path": request.path} if request.archive else guest_request
        async with AsyncExitStack() as opened:
            try:
                stream = await opened.enter_async_context(
                    self.stream_into(context, actor, request.actor, first, pin=True)
                )
            except _FAILED_WAKES as error:
                async for data in self._read_stored(context, actor, request, error):
                    yield data
                return
            is_done = not request.archive
            try:
                while data := await stream.read():
                    is_done = True
                    yield data
            except Incompatible:  # The guests of release 0.1.0 have no `pack_file`.
                if is_done:
                    raise
            if is_done:
                return
            async with self.stream_into(context, actor, request.actor, guest_request, pin=True) as stream:
                async for data in _archivers_output(stream):
                    yield data

    async def _read_stored(
        self, context: Context, actor: Actor, request: pb.FileRequest, failed_wake: Exception | None
    ) -> AsyncGenerator[bytes, None]:
        actor = await self.scheduler.get_by_id(actor.id)
        has_newer_files = actor.state in (State.RUNNING, State.SUSPENDING)
        if actor.snapshot is None or (failed_wake and has_newer_files):
            raise failed_wake or Missing(f"actor {actor} has no stored files")
        actor_status.require_seen(actor, seen_rollbacks(request.actor))
        context.set_trailing_metadata(((ROLLBACKS_KEY, str(actor.rollbacks)),))
        if request.user and request.path.startswith("~"):
            raise failed_wake or InvalidArgument("only a running sandbox knows where a user's home is")
        path = posixpath.join(pb.ActorSpec.FromString(actor.spec).cwd or specs.WORKSPACE, request.path)
        try:
            files = await StoredFiles.open(self.repository, actor.snapshot)
            async for data in stored_reads.read(files, path, archive=request.archive):
                yield data
        except NotStored:
            limit = f"{path} leads outside {', '.join(files.mounts)}"
            if failed_wake and (known := as_user_error(failed_wake)):
                raise type(known)(f"{limit}, so the actor must run to read it: {known}") from None
            raise InvalidArgument(f"{limit}, which is all that can be read of a Python actor") from None
        except snapshot.Corrupt:
            if (await self.scheduler.get_by_id(actor.id)).snapshot == actor.snapshot:
                raise
            raise Unavailable(f"actor {actor} was saved again while its files were read; try again") from None

    async def WriteFile(self, requests: AsyncIterator[pb.WriteFileRequest], context: Context) -> pb.Empty:
        first = await first_of(requests)
        file = first.file
        actor = await self.allowed_actor(context, file.actor)
        async with self.stream_into(
            context, actor, file.actor, _request(file, writing=True), pin=True
        ) as stream:
            with feeding(stream, _pass_content(first, requests, stream)):
                if file.archive:
                    async for _ in _archivers_output(stream):
                        pass
                else:
                    await stream.read()
        return pb.Empty()


def _request(file: pb.FileRequest, *, writing: bool) -> dict[str, Any]:
    specs.check_path(file.path)
    if not 0 <= file.mode <= 0o7777:
        raise InvalidArgument(f"{file.mode:#o} is not a file's mode")
    if not file.archive:
        # The guests of release 0.1.0 would ignore the user, but they refuse an unknown operation.
        op = ("write" if writing else "read") + ("_as" if file.user else "")
        return {"op": op, "path": file.path, "mode": file.mode, "user": specs.check_user(file.user)}
    if file.user:
        raise InvalidArgument("a user can be named for a plain file, and not for an archive")
    command = [*PYTHON, f"{TOOLS}/guest/archive.py", "unpack" if writing else "pack", file.path]
    return start_request("exec", pb.StartProcessRequest(command=command, stdin=writing, env=_ARCHIVERS_ENV))


async def _pass_content(
    message: pb.WriteFileRequest, rest: AsyncIterator[pb.WriteFileRequest], stream: Stream
) -> None:
    archive = message.file.archive
    while True:
        if archive:
            await send_input(stream, pb.ProcessInput(stdin=message.data, close_stdin=message.last))
        else:
            await stream.write(message.data)
        if message.last:
            stream.write_eof()
            return
        if (following := await anext(rest, None)) is None:
            raise ConnectionLost("the upload ended before its last message")
        message = following


async def _archivers_output(stream: Stream) -> AsyncIterator[bytes]:
    stderr = b""
    async for output in read_output(stream, until_exit=True):
        stderr = (stderr + output.stderr)[-1000:]
        if output.stdout:
            yield output.stdout
        elif output.exit.code:
            raise (Missing if output.exit.code == MISSING else InvalidArgument)(
                stderr.decode(errors="replace").strip()
            )
