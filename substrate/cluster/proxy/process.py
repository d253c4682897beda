"""Builds the parts of a proxy, and takes it from its start to the end of its drain."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import ssl
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from redis.asyncio import Redis
from redis.exceptions import RedisError

from substrate.cluster.listeners import address_of, tls_context
from substrate.cluster.proxy.config import DRAINING, READY, ProxyConfig
from substrate.cluster.proxy.handover import Handover
from substrate.cluster.proxy.leaders_api import leaders_api
from substrate.cluster.proxy.secrets import LeadersSecrets
from substrate.control.actors.streams import ActorStreams
from substrate.control.auth.guard import Guard
from substrate.control.peers.holding import HoldingConnector
from substrate.control.peers.peer import Peer
from substrate.control.peers.proxies import ProxyReport
from substrate.control.peers.shared import Shared
from substrate.control.workers.python_calls import PythonCalls
from substrate.errors import Error
from substrate.model.previews import Seals
from substrate.net.rpc import Rpc
from substrate.proxy.inbound.guest_services import GuestServices, local_api
from substrate.proxy.inbound.pending import PendingConnections, listen
from substrate.proxy.inbound.previews import Previews
from substrate.proxy.inbound.router import Router
from substrate.proxy.outbound.dialer import Dialer
from substrate.proxy.outbound.kept_calls import KeptCalls
from substrate.proxy.outbound.own_ports import OwnPorts
from substrate.storage.secrets import Secrets
from substrate.system import syscalls
from substrate.system.background import Background
from substrate.system.gc_tuning import return_memory_when_idle

log = logging.getLogger(__name__)

DRAIN_SECONDS = 600
QUIET_SECONDS = 1  # For a connection that a worker gave us just before it heard that we drain.
FLUSH_SECONDS = 20  # Past an election.
REPORT_SECONDS = 1
PARTING_SECONDS = 0.1  # For the last messages to leave.


class Proxy:
    """The first of `routers` has TLS if the configuration has a certificate."""

    def __init__(self, config: ProxyConfig, redis: Redis, routers: Sequence[socket.socket]) -> None:
        self._config, self._routers, key = config, routers, config.key
        peer = self._peer = Peer(config.name, key, redis, PythonCalls(enabled=False))
        guard = Guard(config.token, redis)
        shared = self._shared = Shared(peer, redis, guard)
        self._streams = ActorStreams(peer.scheduler, peer.attachments, peer.open_calls, shared.traces)
        if config.embedded:
            services = GuestServices(self._streams.find, partial(local_api, Path(config.api_socket)))
        else:
            api = partial(leaders_api, peer.leader, key)
            services = GuestServices(self._streams.find, api, is_beside_api=False)
        previews = Previews(Seals(key), peer.scheduler.get_for_request)
        self._router = Router(HoldingConnector(self._streams, peer.leader), guard, previews, services)
        is_remote = config.secrets_dir and not config.embedded
        secrets = (
            LeadersSecrets(redis, key, peer.leader) if is_remote else Secrets(redis, key, config.secrets_dir)
        )
        own = OwnPorts(config.own_services, self._nodes)
        dialer = Dialer(config.allow_loopback, own.includes, config.http_proxies)
        self._kept = KeptCalls(redis, key, is_proxy=True)
        self._egress = shared.egress(secrets, dialer, self._streams.mark_reached, self._kept)
        peer.leader.handlers |= {
            "report": self._report,
            "nodes": self._set_nodes,
            "drain": self._drain_for_leader,
        }
        peer.leader.on_link.append(self._report)
        self._router_address = address_of(routers[0]) if routers else ""
        self._leaders_nodes: list[str] = []
        self._reported: Counter[str] = Counter()
        self._must_drain, self._drained = asyncio.Event(), asyncio.Event()
        self._listening: list[Callable[[], object]] = []
        self._background = Background()

    async def run(self, control: socket.socket) -> None:
        await self._shared.start()
        self._peer.start()
        self._background.keep_running(self._keep_reporting)
        self._background.keep_running(return_memory_when_idle)
        await (self._run_embedded if self._config.embedded else self._run_joined)(control)

    async def _run_embedded(self, control: socket.socket) -> None:
        """Serve until the server hangs up."""
        handover = Handover(self._peer, self._egress, self._kept)
        await handover.restore()
        await self._open()
        control.sendall(READY)
        server = Rpc(b"", handover.handlers | {"stop": self._stop}, dialled=False)
        await asyncio.get_running_loop().create_unix_connection(lambda: server.link, sock=control)
        await server.run()

    async def _run_joined(self, control: socket.socket) -> None:
        """Serve until SIGTERM, or until the leader has drained this node's workers."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._must_drain.set)
        await self._open()
        control.sendall(READY)
        await self._must_drain.wait()
        control.sendall(DRAINING)
        await self._drain()
        await self._close(FLUSH_SECONDS)
        await self._peer.listing.remove()
        self._drained.set()
        await asyncio.sleep(PARTING_SECONDS)

    async def _drain_for_leader(self, _: Rpc) -> None:
        self._must_drain.set()
        await self._drained.wait()

    async def _open(self) -> None:
        handshakes, tls = PendingConnections(1 / 8), self._tls()
        for index, sock in enumerate(self._routers):
            self._listening.append(await listen(sock, self._protocol, None if index else tls, handshakes))
        self._peer.links.act_as_proxy_for(lambda worker: worker.name.startswith(self._config.worker_prefix))
        log.info("%s serves, with its router at %s", self._config.name, self._router_address or "no port")

    async def _drain(self) -> None:
        log.info("%s drains", self._config.name)
        self._report()
        self._stop_listening()
        self._peer.links.act_as_proxy_for(lambda _: False)
        self._background.start(self._router.drain())
        deadline, was_empty = time.monotonic() + DRAIN_SECONDS, False
        while time.monotonic() < deadline:
            # Also the last bytes of a connection that has ended, for an actor that has yet to wake.
            sessions = self._peer.sessions.by_actor.values()
            is_empty = not (self._router.connections or any(s.streams or s.has_news for s in sessions))
            if is_empty and was_empty:
                return
            was_empty = is_empty
            await asyncio.sleep(QUIET_SECONDS)
        held = self._router.connections + self._egress.held_connections
        log.warning("%s resets %d connections that have outlasted its drain", self._config.name, held)

    async def _stop(self, _: Rpc) -> None:
        await self._close(QUIET_SECONDS)

    async def _close(self, flush_seconds: float) -> None:
        self._stop_listening()
        await self._router.close()
        await self._peer.sessions.close()
        self._report()
        with suppress(Error, OSError, RedisError):
            async with asyncio.timeout(flush_seconds):
                await self._egress.stop()
                while not await self._shared.flush():  # There is no leader yet.
                    await asyncio.sleep(PARTING_SECONDS)

    def _stop_listening(self) -> None:
        while self._listening:
            self._listening.pop()()

    def _protocol(self) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._router.handle)

    def _tls(self) -> ssl.SSLContext | None:
        if not self._config.certificate:
            return None
        return tls_context(file := in_memory(self._config.certificate), file)

    def _nodes(self) -> list[str]:
        workers = (worker.address for worker in self._peer.links.workers.values())
        return [self._config.ray, self._peer.leader.address, *workers, *self._leaders_nodes]

    def _set_nodes(self, _: Rpc, nodes: list[str]) -> None:
        self._leaders_nodes = nodes

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            self._report()

    def _report(self, _: Rpc | None = None) -> None:
        if not self._peer.leader.is_linked:
            return
        totals = Counter(self._streams.calls_by_tier)
        report = ProxyReport(
            router=self._router_address,
            worker_prefix=self._config.worker_prefix,
            is_draining=self._must_drain.is_set(),
            inbound=self._router.connections,
            outbound=self._egress.held_connections,
            memory=psutil.Process().memory_info().rss,
            cpu_seconds=time.process_time(),
            calls=totals - self._reported,
            model_calls=len(self._egress.calls.in_flight),
        )
        self._peer.leader.notify("proxy_report", report)
        self._reported = totals


def in_memory(text: str) -> str:
    """The path of a file with this text, which is on no disk and ends with this process."""
    with open(descriptor := syscalls.memfd_create("pem"), "w", encoding="latin-1", closefd=False) as file:
        file.write(text)
    return f"/proc/self/fd/{descriptor}"
