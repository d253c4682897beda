"""The ways to stop a server that need no API: signals, and a socket for `ax down` on the same machine.

The API is served only while the server leads, so it is gone when Redis is.
"""

from __future__ import annotations

import asyncio
import json
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil
from google.protobuf import json_format

from substrate.cluster.shutdown import Shutdown
from substrate.cluster.stopping import Throttle, describe, socket_path
from substrate.errors import Error, Unavailable
from substrate.proto import control_pb2 as pb
from substrate.provision import Report
from substrate.system.background import Background
from substrate.system.child_process import signal_all

HEARTBEAT_SECONDS = 0.5
EXIT_SECONDS = 75  # From the decision to stop. Ray gets 40 of them, and Redis 10.


@contextmanager
def shutdown_socket(home: Path, *, embedded: bool) -> Iterator[socket.socket]:
    """Listen for `ax down`, which also learns our process id from the socket. Requires the home's lock."""
    path = socket_path(home, embedded=embedded)
    for stale in path.parent.iterdir():
        stale.unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()


@asynccontextmanager
async def taking_requests(shutdown: Shutdown, listener: socket.socket, report: Report) -> AsyncIterator[None]:
    background, loop = Background(), asyncio.get_running_loop()
    refused = False  # For want of Redis.

    async def stop_on_signal() -> None:
        nonlocal refused
        try:
            request = pb.ShutdownRequest(force=refused and not shutdown.has_records)
            outcome = await shutdown.stop_with_progress(request, Throttle(report), HEARTBEAT_SECONDS)
        except Error as error:
            refused = isinstance(error, Unavailable)
            way = "send another signal or run" if refused else "run"
            report(f"Error: {error}\nTo stop anyway and lose unsaved work, {way} `ax down --force`.")
        else:
            for line in describe(outcome):
                report(line)

    def on_signal() -> None:
        if not shutdown.under_way:
            background.start(stop_on_signal())
        elif not shutdown.decided.is_set():
            report(f"{shutdown.progress}. To hurry it, run `ax down --force`.")

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def tell(**fields: object) -> None:
            if not writer.is_closing():
                writer.write(json.dumps(fields).encode() + b"\n")

        tell(progress="")  # The client asks only now, so that one that gave up leaves no request behind.
        try:
            if line := await reader.readline():
                request = json_format.Parse(line, pb.ShutdownRequest())
                outcome = await shutdown.stop_with_progress(
                    request, lambda progress: tell(progress=progress), HEARTBEAT_SECONDS
                )
                tell(report=json_format.MessageToDict(outcome))
            await writer.drain()
        except ConnectionError:
            pass
        except Error as error:
            tell(error=str(error), kind=type(error).__name__)
        finally:
            writer.close()

    async def bound_the_exit() -> None:
        await shutdown.decided.wait()
        timer = threading.Timer(EXIT_SECONDS, _exit_now)
        timer.daemon = True
        timer.start()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, on_signal)
    background.start(bound_the_exit())
    server = await asyncio.start_unix_server(answer, sock=listener.dup())
    try:
        yield
    finally:
        server.close()
        await background.cancel()


def _exit_now() -> None:
    """Kill our children and exit, when the clean-up hangs. All that could be stored already is."""
    signal_all(psutil.Process().children(recursive=True), signal.SIGKILL)
    os._exit(0)
