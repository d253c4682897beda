"""Handles the host's requests to the guest: streams, status probes and barriers."""

from __future__ import annotations

import gc
import os
import signal
from contextlib import suppress
from functools import partial

from . import accounts, children, entries, frames, limits, sockets, usage
from .channel import Channel, Request, Stream
from .children import Context
from .command import Command
from .files import Files
from .flow import Reset
from .network import Network
from .processes import Processes
from .relocator import remove_copies


class Actor:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._command: Command | None = None
        self._processes: Processes | None = None
        self._request_driven = False
        self._killed_for = ""
        self._earlier_exit: int | None = None  # Of a command that ended before this boot.
        channel.status, channel.exit_code, channel.kill = self._status, self._exit_code, self._kill
        channel.handlers |= {"boot": self._boot, "connect": self._connect, "terminate": self._terminate}

    async def _boot(self, stream: Stream, request: Request) -> None:
        context = Context(request["env"], request["cwd"], accounts.find(request["user"]))
        os.umask(0o022)
        limits.show_cpu(request.get("cpu", 0))
        for folder in request["owned"]:
            context.give(folder)
            remove_copies(folder)
        context.make_folder(context.cwd)
        processes = self._processes = Processes(context)
        files = Files(context)
        self._channel.handlers |= {
            "exec": processes.execute,
            "start": processes.start,
            "exec_as": processes.execute,
            "start_as": processes.start,
            "output": processes.read,
            "input": processes.write,
            "launch": processes.launch,
            "attach": processes.attach,
            "processes": processes.show,
            "usage": usage.report,
            "read": files.read,
            "pack_file": files.pack,
            "write": files.write,
            "read_as": files.read,
            "write_as": files.write,
            "entries": partial(entries.serve, context),
        }
        for service, port in request["services"].items():
            sockets.listen(self._channel, "127.0.0.1", port, {"op": service})
        Network(self._channel).start(request["files"], request["literals"])
        while preface := await stream.read():
            self._channel.send(frames.LOG, preface)
        gc.freeze()  # A collection would dirty every page that it looks at.
        if ending := request.get("ending"):
            self._earlier_exit, self._killed_for = ending["code"], ending["killed_for"]
        elif request["command"]:
            self._command = Command(self._channel, request["command"], context)
            self._request_driven = request["server"]
            if self._request_driven:
                await self._command.wait_until_listening(request["port"], request["timeout"])

    async def _connect(self, stream: Stream, request: Request) -> None:
        if sock := await sockets.connect(request["port"]):
            await sockets.relay(stream, sock)
            return
        message = f"nothing listens on port {request['port']}"
        if self._command and self._command.code is not None:
            message += ": " + self._command.explain(f"exited with code {self._command.code}")
        raise Reset(message)

    async def _terminate(self, stream: Stream, request: Request) -> None:
        if self._command:
            await self._command.terminate(request["grace"])
        if request.get("kill"):
            self._kill("")
            if self._command:
                await self._command.terminate(request["grace"])  # Until its exit is known.

    def _kill(self, reason: str) -> None:
        if self._command and self._command.child.code is None:
            self._killed_for = reason
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)

    def _exit_code(self) -> int | None:
        return self._command.code if self._command else self._earlier_exit

    def _status(self) -> Request:
        command, code = self._command, self._exit_code()
        job_running = command is not None and code is None and not self._request_driven
        # A server's children serve its requests, and what a finished job left in its session is finished too.
        own_session = command.child.pid if command else None
        passive = self._processes.passive_pids() if self._processes else set()
        sessions = children.sessions()
        needs_timer_wakes = job_running or any(
            session != own_session and pid not in passive for pid, session in sessions.items()
        )
        working = needs_timer_wakes and any(map(children.is_working, sessions))
        return {
            "exit": code,
            "turns": needs_timer_wakes,
            "working": working,
            "timing": bool(self._processes and self._processes.is_timing()),
            "killed_for": self._killed_for,
        }
