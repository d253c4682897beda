"""`ateenv.v1alpha.ProcessService`, on the Control API."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator

import grpc

from ax_api.guest_services.spool import STREAMS, Spool
from ax_api.guest_services.targets import Call, Targets
from ax_api.proto import guest_pb2 as guest
from ax_api.proto.guest_pb2_grpc import ProcessServiceServicer
from ax_api.resources.control import Control, call
from substrate.client.endpoint import translate
from substrate.errors import InvalidArgument, NoCapacity, NotFound, Timeout
from substrate.proto import control_pb2 as pb
from substrate.system.background import Background

MAX_PROCESSES = 32  # For each atespace. Finished ones make room, oldest first.
KEPT_SECONDS = 600  # After a process has ended, or while it waits for a reader.


class ProcessService(ProcessServiceServicer):
    def __init__(self, targets: Targets, control: Control, background: Background) -> None:
        self._targets, self._control, self._background = targets, control, background
        self._spools: dict[tuple[str, str, str], Spool] = {}  # By atespace, actor and id.

    async def StartProcess(self, request: guest.StartProcessRequest, context: Call) -> guest.Process:
        actor, id = await self._targets.enter(context, "StartProcess"), secrets.token_hex(8)
        self._make_room(actor.atespace)
        start = pb.StartProcessRequest(
            actor=actor,
            id=id,
            command=request.command,
            cwd=request.cwd,
            env=request.env,
            stdin=request.stdin,
            timeout=request.timeout.seconds + request.timeout.nanos / 1e9,
        )
        process = guest.Process(process_id=id, command=request.command, state=guest.PROCESS_STATE_RUNNING)
        spool = self._spools[actor.atespace, actor.name, id] = Spool(process)
        started = asyncio.Event()
        self._background.start(self._run(start, spool, started))
        await started.wait()
        return spool.state()

    async def GetProcess(self, request: guest.GetProcessRequest, context: Call) -> guest.Process:
        return self._find(await self._targets.enter(context), request.process_id).state()

    async def StreamProcessOutput(
        self, request: guest.StreamProcessOutputRequest, context: Call
    ) -> AsyncIterator[guest.ProcessOutput]:
        spool = self._find(await self._targets.enter(context), request.process_id)
        async for output in spool.read(request.stdout_offset, request.stderr_offset, follow=request.follow):
            yield output

    async def WriteProcessInput(
        self, requests: AsyncIterator[guest.WriteProcessInputRequest], context: Call
    ) -> guest.WriteProcessInputResponse:
        actor, spool, written = await self._targets.enter(context), None, 0
        async for request in requests:
            spool = spool or self._find(actor, request.process_id)
            await self._send(actor, spool, pb.ProcessInput(stdin=request.data, close_stdin=request.close))
            written += len(request.data)
        return guest.WriteProcessInputResponse(bytes_written=written)

    async def SignalProcess(self, request: guest.SignalProcessRequest, context: Call) -> guest.Process:
        actor = await self._targets.enter(context, "SignalProcess")
        spool = self._find(actor, request.process_id)
        if not request.signal:
            raise InvalidArgument("name a signal")
        if not spool.is_over:
            process = pb.ProcessRef(actor=actor, id=request.process_id)
            send = pb.ProcessInput(signal=request.signal)
            await call(self._control.WriteProcess(pb.WriteProcessRequest(process=process, send=send)))
        return spool.state()

    async def _send(self, actor: pb.Ref, spool: Spool, send: pb.ProcessInput) -> None:
        if spool.is_over:
            raise InvalidArgument("the process has ended")
        process = pb.ProcessRef(actor=actor, pid=spool.process.pid)  # By pid, a closed stdin is an error.
        await call(self._control.WriteProcess(pb.WriteProcessRequest(process=process, send=send)))

    async def _run(self, start: pb.StartProcessRequest, spool: Spool, started: asyncio.Event) -> None:
        outputs = self._control.LaunchProcess(start)
        try:
            async for output in outputs:
                kind = output.WhichOneof("output")
                if kind == "started":
                    spool.process.pid = output.started.pid
                    spool.process.started_at.GetCurrentTime()
                    started.set()
                elif kind == "exit":
                    spool.finish(output.exit.code)
                elif kind in STREAMS:
                    async with asyncio.timeout(KEPT_SECONDS):
                        await spool.add(kind, getattr(output, kind))
        except TimeoutError:
            spool.fail(Timeout(f"nobody read the process's output for {KEPT_SECONDS} s"))
        except grpc.RpcError as error:
            spool.fail(translate(error))
        finally:
            outputs.cancel()
            started.set()
            key = start.actor.atespace, start.actor.name, start.id
            asyncio.get_running_loop().call_later(KEPT_SECONDS, self._spools.pop, key, None)

    def _find(self, actor: pb.Ref, id: str) -> Spool:
        if spool := self._spools.get((actor.atespace, actor.name, id)):
            return spool
        raise NotFound(f'task "{actor.name}" has no process {id[:80]!r}')

    def _make_room(self, atespace: str) -> None:
        own = [key for key in self._spools if key[0] == atespace]
        if len(own) >= MAX_PROCESSES:
            if not (finished := [key for key in own if self._spools[key].is_over]):
                raise NoCapacity(f"the atespace already runs {MAX_PROCESSES} processes through this service")
            del self._spools[finished[0]]
