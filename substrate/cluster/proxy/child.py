"""Starts one proxy process, which ends with its parent at the latest."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from substrate.cluster.proxy.config import READY
from substrate.system.child_process import ChildProcess, inheritable

MODULE = "substrate.cluster.proxy"
MAX_RESTART_PAUSE = 5


class ProxyChild:
    """`routers` are listening sockets. They stay the parent's too, so clients wait there during a restart."""

    def __init__(self, logs: Path, routers: Sequence[socket.socket]) -> None:
        self.control, theirs = socket.socketpair()
        self.control.setblocking(False)
        with theirs, inheritable(theirs, *routers) as descriptors:
            self.process = ChildProcess(
                [sys.executable, "-P", "-m", MODULE, *map(str, descriptors)],
                log=logs / "proxy-output.log",
                cwd=Path("/"),
                descriptors=descriptors,
            )
        threading.Thread(target=self._hang_up_at_its_end, name="proxy", daemon=True).start()

    async def configure(self, config: Mapping[str, object]) -> bool:
        """Wait until it serves. False if it ends instead."""
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(self.control, msgspec.json.encode(config) + b"\n")
        return await self.next_word() == READY

    async def next_word(self) -> bytes:
        """Empty once it has ended."""
        with suppress(ConnectionError):
            return await asyncio.get_running_loop().sock_recv(self.control, 1)
        return b""

    def kill(self) -> None:
        self.process.stop(0)
        self.control.close()

    def _hang_up_at_its_end(self) -> None:
        """The shell that ties it to us has its end of the socket too, so its death alone closes nothing."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        with suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)


def restart_pause(last_pause: float, lifetime: float) -> float:
    """None after a proxy that ran well, and more each time that one fails at its start."""
    return 0 if lifetime > 2 * MAX_RESTART_PAUSE else min(2 * last_pause + 0.1, MAX_RESTART_PAUSE)
