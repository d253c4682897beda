"""The methods that describe, list, make, move and remove a sandbox's files and folders."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from substrate.control.api.methods.base import Context, StreamMethods
from substrate.control.streams.processes import read_output, start_request
from substrate.errors import ConnectionLost, Incompatible, InvalidArgument
from substrate.guest.flow import Reset
from substrate.model.specs import check_path, check_user
from substrate.net.session import guest_error
from substrate.proto import control_pb2 as pb
from substrate.worker.sandbox.gvisor.layout import guest_command

MAX_LINE_BYTES = 1 << 20


class EntryMethods(StreamMethods):
    async def GetFileInfo(self, request: pb.PathRequest, context: Context) -> pb.FileInfo:
        return await self._described(context, request, "stat")

    async def ListFiles(self, request: pb.PathRequest, context: Context) -> AsyncIterator[pb.FileList]:
        async with aclosing(self._entries(context, request, "list")) as batches:
            async for batch in batches:
                yield pb.FileList(files=batch)

    async def MakeFolder(self, request: pb.PathRequest, context: Context) -> pb.FileInfo:
        return await self._described(context, request, "make_folder")

    async def MoveFile(self, request: pb.PathRequest, context: Context) -> pb.FileInfo:
        return await self._described(context, request, "move")

    async def RemoveFile(self, request: pb.PathRequest, context: Context) -> pb.Empty:
        async with aclosing(self._entries(context, request, "remove")) as batches:
            await anext(batches, None)
        return pb.Empty()

    async def _described(self, context: Context, request: pb.PathRequest, action: str) -> pb.FileInfo:
        async with aclosing(self._entries(context, request, action)) as batches:
            async for batch in batches:
                return batch[0]
        raise ConnectionLost("the guest described no file")

    async def _entries(
        self, context: Context, request: pb.PathRequest, action: str
    ) -> AsyncGenerator[list[pb.FileInfo], None]:
        rest = b""
        async with aclosing(self._output(context, request, action)) as chunks:
            async for data in chunks:
                *lines, rest = (rest + data).split(b"\n")
                if len(rest) > MAX_LINE_BYTES:
                    raise ConnectionLost("the guest broke the channel's protocol: a file's entry is too long")
                if lines:
                    yield list(map(_parse, lines))

    async def _output(
        self, context: Context, request: pb.PathRequest, action: str
    ) -> AsyncGenerator[bytes, None]:
        actor = await self.allowed_actor(context, request.actor)
        order, answered = _order(request, action), False
        async with self.stream_into(context, actor, request.actor, order, pin=True) as stream:
            try:
                while data := await stream.read():
                    answered = True
                    yield data
                return
            except Incompatible:  # The guests of release 0.1.0 have no `entries`.
                if answered:
                    raise
        command = [*guest_command("entries"), json.dumps(order)]
        start = pb.StartProcessRequest(command=command, env={"LC_ALL": "C", "LD_PRELOAD": ""})
        async with self.stream_into(
            context, actor, request.actor, start_request("exec", start), pin=True
        ) as stream:
            stderr = b""
            async for output in read_output(stream, until_exit=True):
                stderr = (stderr + output.stderr)[:4096]
                yield output.stdout
                if output.exit.code:
                    kind, _, message = stderr.decode(errors="replace").strip().partition("\n")
                    raise guest_error(Reset(message or kind, kind))


def _order(request: pb.PathRequest, action: str) -> dict[str, Any]:
    if request.depth < 0:
        raise InvalidArgument("a depth cannot be negative")
    return {
        "op": "entries",
        "action": action,
        "path": check_path(request.path),
        "destination": check_path(request.destination) if action == "move" else "",
        "user": check_user(request.user),
        "depth": request.depth or 1,
        "exist_ok": request.exist_ok,
    }


def _parse(line: bytes) -> pb.FileInfo:
    try:
        return pb.FileInfo(**json.loads(line))
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ConnectionLost(f"the guest broke the channel's protocol: {error}") from None
