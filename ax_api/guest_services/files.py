"""`ateenv.v1alpha.FileSystemService`, on the Control API."""

from __future__ import annotations

from collections.abc import AsyncIterator

from ax_api.guest_services.targets import Call, Targets
from ax_api.proto import guest_pb2 as guest
from ax_api.proto.guest_pb2_grpc import FileSystemServiceServicer
from ax_api.resources.control import Control, ending
from substrate.control.api.methods.base import first_of
from substrate.errors import InvalidArgument
from substrate.proto import control_pb2 as pb

MAX_ERROR_BYTES = 1000


class FileSystemService(FileSystemServiceServicer):
    def __init__(self, targets: Targets, control: Control) -> None:
        self._targets, self._control = targets, control

    async def ReadFile(
        self, request: guest.ReadFileRequest, context: Call
    ) -> AsyncIterator[guest.ReadFileResponse]:
        file = pb.FileRequest(actor=await self._targets.enter(context), path=request.path)
        with ending(chunks := self._control.ReadFile(file)):
            async for chunk in chunks:
                yield guest.ReadFileResponse(chunk=chunk.data)

    async def WriteFile(
        self, requests: AsyncIterator[guest.WriteFileRequest], context: Call
    ) -> guest.WriteFileResponse:
        actor, first = await self._targets.enter(context, "WriteFile"), await first_of(requests)
        if first.seek_offset < 0 or first.mode > 0o7777:
            raise InvalidArgument("seek_offset cannot be negative, and mode is at most 07777")
        reply = guest.WriteFileResponse(bytes_written=len(first.chunk))

        async def chunks() -> AsyncIterator[bytes]:
            yield first.chunk
            async for request in requests:
                reply.bytes_written += len(request.chunk)
                yield request.chunk
            await context.send_initial_metadata(())  # Fails if the requests ended because the caller left.

        file = pb.FileRequest(actor=actor, path=first.path, mode=first.mode, user="~")
        await (
            self._patch(file, first.seek_offset, chunks())
            if first.seek_offset
            else self._replace(file, chunks())
        )
        return reply

    async def _replace(self, file: pb.FileRequest, chunks: AsyncIterator[bytes]) -> None:
        async def messages() -> AsyncIterator[pb.WriteFileRequest]:
            yield pb.WriteFileRequest(file=file)
            async for chunk in chunks:
                yield pb.WriteFileRequest(data=chunk)
            yield pb.WriteFileRequest(last=True)

        with ending(writing := self._control.WriteFile(messages())):
            await writing

    async def _patch(self, file: pb.FileRequest, offset: int, chunks: AsyncIterator[bytes]) -> None:
        async def messages() -> AsyncIterator[pb.ExecInput]:
            command = [
                "dd",
                f"of={file.path}",
                f"seek={offset}",
                "oflag=seek_bytes",
                "conv=notrunc",
                "bs=64k",
            ]
            yield pb.ExecInput(start=pb.StartProcessRequest(actor=file.actor, command=command, stdin=True))
            async for chunk in chunks:
                yield pb.ExecInput(send=pb.ProcessInput(stdin=chunk))
            yield pb.ExecInput(send=pb.ProcessInput(close_stdin=True))

        said = b""
        with ending(outputs := self._control.Exec(messages())):
            async for output in outputs:
                said = (said + output.stderr)[:MAX_ERROR_BYTES]
                if output.exit.code:
                    raise InvalidArgument(
                        f"cannot write at an offset: {said.decode(errors='replace').strip()}"
                    )
