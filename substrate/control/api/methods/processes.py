"""The methods that run processes in a sandbox, or connect to them."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import nullcontext, suppress

from scheduler import Actor
from substrate.control.actors.streams import connect_request
from substrate.control.api.methods.base import Context, StreamMethods, feeding, first_of
from substrate.control.streams.processes import read_message, read_output, send_input, start_request
from substrate.errors import InvalidArgument, Timeout
from substrate.model.specs import check_seconds
from substrate.net.session import Stream
from substrate.proto import control_pb2 as pb
from substrate.traces.recorder import trace_of

Outputs = AsyncIterator[pb.ProcessOutput]


class ProcessMethods(StreamMethods):
    async def Exec(
        self, requests: AsyncIterator[pb.ExecInput], context: Context
    ) -> AsyncIterator[pb.ProcessOutput]:
        start = (await first_of(requests)).start
        actor = await self.allowed_actor(context, start.actor)
        request = start_request("exec", start)
        async with self.stream_into(context, actor, start.actor, request, pin=not start.parkable) as stream:
            with feeding(stream, _pass_input(requests, stream)):
                async for output in self._traced(actor, request["id"], read_output(stream, until_exit=True)):
                    yield output

    async def StartProcess(self, request: pb.StartProcessRequest, context: Context) -> pb.ProcessRef:
        actor = await self.allowed_actor(context, request.actor)
        start = start_request("start", request)
        async with self.stream_into(context, actor, request.actor, start, pin=True) as stream:
            stream.write_eof()
            await stream.read()
        return pb.ProcessRef(actor=request.actor, id=start["id"])

    async def LaunchProcess(
        self, request: pb.StartProcessRequest, context: Context
    ) -> AsyncIterator[pb.ProcessOutput]:
        actor = await self.allowed_actor(context, request.actor)
        launch = start_request("launch", request) | {"op": "launch"}
        async with self.stream_into(context, actor, request.actor, launch, pin=False) as stream:
            async for output in self._traced(actor, launch["id"], read_output(stream, until_exit=True)):
                yield output

    async def ListProcesses(self, request: pb.Ref, context: Context) -> pb.ProcessList:
        actor, found = await self.allowed_actor(context, request), pb.ProcessList()
        async with self.stream_into(context, actor, request, {"op": "processes"}, pin=True) as stream:
            await read_message(stream, found)
        return found

    async def GetSandboxUsage(self, request: pb.Ref, context: Context) -> pb.SandboxUsage:
        actor, usage = await self.allowed_actor(context, request), pb.SandboxUsage()
        async with self.stream_into(context, actor, request, {"op": "usage"}, pin=True) as stream:
            await read_message(stream, usage)
        return usage

    async def ReadProcess(
        self, request: pb.ReadProcessRequest, context: Context
    ) -> AsyncIterator[pb.ProcessOutput]:
        ref, offsets = request.process.actor, [request.stdout_offset, request.stderr_offset]
        actor = await self.allowed_actor(context, ref)
        if min(offsets) < 0:
            raise InvalidArgument("an offset cannot be negative")
        read = _about(request.process, "attach" if request.consume else "output")
        read |= {"offsets": offsets, "follow": request.follow}
        seconds = check_seconds(request.hold_seconds, "hold_seconds")
        async with self.stream_into(context, actor, ref, read, pin=bool(seconds)) as stream:
            with suppress(Timeout), stream.timeout(seconds, Timeout()) if seconds else nullcontext():
                outputs = read_output(stream, until_exit=request.follow or request.consume)
                async for output in self._traced(actor, request.process.id, outputs, timed=False):
                    yield output

    def _traced(self, actor: Actor, id: str, outputs: Outputs, *, timed: bool = True) -> Outputs:
        """The same outputs, and a line in the actor's trace if they end with the process's exit."""

        async def watched() -> Outputs:
            began = time.monotonic()
            async for output in outputs:
                if output.HasField("exit"):
                    ending = {"exit_code": output.exit.code, "timed_out": output.exit.timed_out}
                    seconds = {"seconds": round(time.monotonic() - began, 6)} if timed else {}
                    self.actors.traces.add(actor, "command", event="exited", id=id, **ending, **seconds)
                yield output

        return watched() if trace_of(actor) else outputs

    async def WriteProcess(self, request: pb.WriteProcessRequest, context: Context) -> pb.Empty:
        ref = request.process.actor
        actor = await self.allowed_actor(context, ref)
        async with self.stream_into(
            context, actor, ref, _about(request.process, "input"), pin=False
        ) as stream:
            await send_input(stream, request.send)
            stream.write_eof()
            await stream.read()
        return pb.Empty()

    async def Connect(
        self, requests: AsyncIterator[pb.ConnectRequest], context: Context
    ) -> AsyncIterator[pb.Chunk]:
        first = await first_of(requests)
        actor = await self.allowed_actor(context, first.actor)
        async with self.stream_into(
            context, actor, first.actor, connect_request(actor, first.port), pin=False
        ) as stream:
            with feeding(stream, _pass_bytes(first.data, requests, stream)):
                while data := await stream.read():
                    yield pb.Chunk(data=data)


def _about(process: pb.ProcessRef, op: str) -> dict[str, object]:
    return {"op": op, "id": process.id, "pid": process.pid}


async def _pass_input(requests: AsyncIterator[pb.ExecInput], stream: Stream) -> None:
    async for request in requests:
        await send_input(stream, request.send)


async def _pass_bytes(first: bytes, requests: AsyncIterator[pb.ConnectRequest], stream: Stream) -> None:
    await stream.write(first)
    async for request in requests:
        await stream.write(request.data)
    stream.write_eof()
