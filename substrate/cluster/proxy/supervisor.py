"""The Ray actor that keeps a proxy running on one node of a joined cluster, with or without a server."""

from __future__ import annotations

import asyncio
import os
import secrets
import signal
import socket
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from substrate.cluster.listeners import bind
from substrate.cluster.proxy.child import ProxyChild, restart_pause
from substrate.cluster.proxy.config import DRAINING
from substrate.errors import SetupError
from substrate.provision import cache_dir
from substrate.system.background import Background


class ProxySupervisor:
    """It outlives upgrades, since it holds the router's socket. So it reads little of the configuration."""

    def __init__(self) -> None:
        self._wanted: tuple[dict[str, Any], str] | None = None  # With the release that is installed here.
        self._listen = ""
        self._routers: list[socket.socket] = []
        self._serving: ProxyChild | None = None
        self._children: set[ProxyChild] = set()
        self._keeping: asyncio.Task[None] | None = None
        self._port_problem = self._problem = ""
        self._background = Background()

    async def keep(self, config: dict[str, Any]) -> str:
        """Have a proxy with this configuration succeed any other. Returns what is wrong at present."""
        had_port = self._listen == config["listen"] and bool(self._routers)
        if not had_port:
            self._bind(config["listen"])
        wanted = config, version("ax-substrate")
        if wanted != self._wanted or (self._routers and not had_port):
            self._stop_keeping()
            self._wanted = wanted
            self._keeping = self._background.keep_running(lambda: self._keep(config))
        return self._problem or self._port_problem

    async def drain(self) -> bool:
        """Have every proxy here drain, with no successor. Returns whether all have ended."""
        self._stop_keeping()
        self._set_serving(None)
        self._close_port()
        return not self._children

    def _bind(self, listen: str) -> None:
        """Outbound connections are served even if the port is not to be had."""
        self._close_port()
        try:
            self._routers, self._listen, self._port_problem = [bind(listen, "--proxy-listen")], listen, ""
        except SetupError as error:
            self._port_problem = str(error)

    def _close_port(self) -> None:
        while self._routers:
            self._routers.pop().close()

    def _stop_keeping(self) -> None:
        if self._keeping:
            self._keeping.cancel()
        self._wanted = self._keeping = None

    async def _keep(self, config: dict[str, Any]) -> None:
        folder = cache_dir() / "node" / config["cluster"]
        pause, name = 0.0, ""
        while True:
            began = time.monotonic()
            (folder / "logs").mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)
            name = name or f"{config['name']}-{secrets.token_hex(3)}"
            if child := await self._start(config | {"name": name}, folder / "logs"):
                leaving = asyncio.Event()
                self._background.start(self._watch(child, leaving))
                self._set_serving(child)
                await leaving.wait()
                if child in self._children:  # It drains. A dead one's name tells the leader that it is gone.
                    name = ""
            await asyncio.sleep(pause := restart_pause(pause, time.monotonic() - began))

    async def _start(self, config: dict[str, Any], logs: Path) -> ProxyChild | None:
        child, is_ready = ProxyChild(logs, self._routers), False
        try:
            is_ready = await child.configure(config | {"log_file": str(logs / "proxy.log")})
        finally:
            if not is_ready:
                child.kill()
        self._problem = "" if is_ready else f"it did not start: {child.process.last_output()}"
        if is_ready:
            self._children.add(child)
        return child if is_ready else None

    def _set_serving(self, child: ProxyChild | None) -> None:
        earlier, self._serving = self._serving, child
        if earlier in self._children and earlier and earlier.process.running():
            with suppress(ProcessLookupError):
                os.kill(earlier.process.pid, signal.SIGTERM)

    async def _watch(self, child: ProxyChild, leaving: asyncio.Event) -> None:
        try:
            while await child.next_word() == DRAINING:
                leaving.set()
        finally:
            leaving.set()
            self._children.remove(child)
            child.kill()
