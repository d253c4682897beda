"""Keeps an embedded cluster's proxy running, and passes it the steps of a shutdown.

The server has a link of its own to it, because a shutdown must also work with no Redis and no leader.
"""

from __future__ import annotations

import asyncio
import logging
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType

import msgspec

from substrate.cluster.proxy.child import ProxyChild, restart_pause
from substrate.cluster.proxy.config import ProxyConfig
from substrate.errors import Error, SetupError
from substrate.net.rpc import Rpc

log = logging.getLogger(__name__)

ANSWER_SECONDS = 5


class EmbeddedProxy:
    """Its process starts at once, so that its imports overlap with the server's own start."""

    def __init__(self, logs: Path, routers: Sequence[socket.socket]) -> None:
        self._logs, self._routers = logs, routers
        self._child = ProxyChild(logs, routers)
        self._rpc: Rpc | None = None
        self._calls_are_open, self._is_stopping = True, False
        self.started = asyncio.Event()  # It has taken up the calls that were kept for it.

    async def run(self, config: ProxyConfig) -> None:
        """Start it again whenever it ends. Raises SetupError if the first does not start."""
        fields = msgspec.to_builtins(config) | {"log_file": str(self._logs / "proxy.log")}
        pause = 0.0
        while True:
            began = time.monotonic()
            if await self._child.configure(fields):
                await self._serve()
            if self._is_stopping:
                await asyncio.Future()
            self._child.kill()
            reason = self._child.process.last_output() or "no reason given"
            if not self.started.is_set():
                raise SetupError(f"the proxy did not start: {reason}")
            log.error("the proxy ended, and is started again: %s", reason)
            while True:
                await asyncio.sleep(pause := restart_pause(pause, time.monotonic() - began))
                try:
                    self._child = ProxyChild(self._logs, self._routers)
                    break
                except OSError as error:
                    log.warning("cannot start the proxy: %s", error)
                    began = time.monotonic()

    async def stop(self) -> None:
        """Have it reset its connections, and store what it has to say of them."""
        self._is_stopping = True
        with suppress(Error, TimeoutError):
            if self._rpc:
                await asyncio.wait_for(self._rpc.call("stop", NoneType), ANSWER_SECONDS)

    def kill(self) -> None:
        self._child.kill()

    def set_calls_open(self, is_open: bool) -> None:
        """Let new model calls through, or make them wait."""
        self._calls_are_open = is_open
        if self._rpc:
            self._rpc.notify("set_calls_open", is_open)

    async def calls_in_flight(self) -> int:
        """A proxy that is slow to answer is taken to have one, so that overload cuts no call."""
        try:
            with suppress(Error):
                if self._rpc:
                    return await asyncio.wait_for(self._rpc.call("calls_in_flight", int), ANSWER_SECONDS)
        except TimeoutError:
            return 1
        return 0

    async def cut_and_keep_calls(self, unsaved: Collection[str], seconds: float) -> list[tuple[str, str]]:
        """See `Handover.cut_and_keep_calls`. Raises an `Error` or TimeoutError if it does not answer."""
        if not self._rpc:
            return []
        asking = self._rpc.call("cut_and_keep_calls", list[tuple[str, str]], list(unsaved), seconds)
        return await asyncio.wait_for(asking, 2 * seconds + ANSWER_SECONDS)

    async def _serve(self) -> None:
        rpc = Rpc(b"", {}, dialled=True)  # Nobody else has this socket, so it needs no key.
        await asyncio.get_running_loop().create_unix_connection(
            lambda: rpc.link, sock=self._child.control.dup()
        )
        try:
            if await rpc.link.trusted:
                self._rpc = rpc
                self.set_calls_open(self._calls_are_open)
                self.started.set()
                await rpc.run()
        finally:
            self._rpc = None
