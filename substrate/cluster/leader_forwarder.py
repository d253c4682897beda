"""Serves the API and router ports: from this server if it leads, and otherwise by relaying to the leader.

Servers of a joined cluster reach each other on two ports of their own, under the cluster's TLS. What
arrives there is never passed on again, so there can be no loop.
"""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

from scheduler import Policy, RedisRecords, Unavailable
from substrate.cluster.listeners import Listeners
from substrate.control.api.port import OPENING_SECONDS, ApiPort, Handler, relay_to
from substrate.errors import ConnectionLost, SetupError
from substrate.net.tls import cluster_tls
from substrate.proxy.inbound.pending import PendingConnections, listen

LEADER_POLL_SECONDS = 0.25


class Peer(msgspec.Struct, frozen=True):
    """What a leader publishes in Redis."""

    host: str
    api_port: int
    router_port: int
    token_digest: str


class LeaderForwarder:
    def __init__(self, listeners: Listeners, grpc_socket: Path, key: bytes, token: str) -> None:
        self._listeners, self._key = listeners, key
        self._api_port = ApiPort(grpc_socket, healthy=lambda: self.started and self._healthy())
        self._peers_api_port = ApiPort(grpc_socket, healthy=lambda: False)
        self._healthy: Callable[[], bool] = lambda: False
        self._router: Handler | None = None
        self._changed = asyncio.Event()
        self._relayed: set[asyncio.StreamWriter] = set()
        self._waiting = PendingConnections(1 / 4)  # For the router, between two leaders.
        self.started = False  # `/healthz` fails until it is set.
        self.leader: Peer | None = None  # Another server.
        self.leader_has_workers = False
        self._own: Peer | None = None
        if listeners.peers:
            api, router = (sock.getsockname()[1] for sock in listeners.peers)
            digest = hmac.new(key, b"token digest " + token.encode(), "sha256").hexdigest()
            self._own = Peer(listeners.peer_host, api, router, digest)

    @property
    def address(self) -> str:
        return msgspec.json.encode(self._own).decode() if self._own else self._listeners.url

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        listeners = self._listeners
        entries = [(self._api_port, listeners.api, listeners.router, listeners.tls)]
        if listeners.plain:
            entries.append((self._api_port, *listeners.plain, None))
        if listeners.peers:
            entries.append((self._peers_api_port, *listeners.peers, cluster_tls(self._key, dialled=False)))
        handshakes = PendingConnections(1 / 8)
        async with AsyncExitStack() as cleanup:
            for api_port, api, router, tls in entries:
                cleanup.push_async_callback(api_port.close)
                await api_port.listen(api, tls, handshakes)
                protocol = partial(self._router_protocol, may_relay=api_port is self._api_port)
                cleanup.callback(await listen(router, protocol, tls, handshakes))
            yield

    def authenticated(self, grpc_peer: str) -> None:
        self._api_port.authenticated(grpc_peer)
        self._peers_api_port.authenticated(grpc_peer)

    @contextmanager
    def leading(self, router: Handler, healthy: Callable[[], bool]) -> Iterator[None]:
        self._router, self._healthy = router, healthy
        self._announce()
        try:
            yield
        finally:
            self._router, self._healthy = None, lambda: False

    async def follow(self, records: RedisRecords) -> None:
        """Pass connections to whichever other server leads, until cancelled."""
        try:
            while True:
                try:
                    async with asyncio.timeout(Policy().leader_lease):
                        self._set_leader(await records.leader())
                        if self.leader and not self.started:
                            self.leader_has_workers = bool(await records.registrations())
                except (Unavailable, TimeoutError):  # The leader may still serve actors that are running.
                    self._healthy = lambda: False
                await asyncio.sleep(LEADER_POLL_SECONDS)
        finally:
            self._set_leader(None)

    def require_same_token(self) -> None:
        if self._own and self.leader and self.leader.token_digest != self._own.token_digest:
            raise SetupError(
                f"the leading server at {self.leader.host} has another administrator's token, so clients "
                "would be refused when this one takes over: copy the file `token` from its AX_HOME"
            )

    def _set_leader(self, address: str | None) -> None:
        leader = None
        if self._own and address != self.address:
            with suppress(msgspec.DecodeError):  # There is none, or it is embedded and takes no relays.
                leader = msgspec.json.decode(address or "", type=Peer)
        self._healthy = lambda: leader is not None
        if leader != self.leader:
            self.leader = leader
            tls = cluster_tls(self._key, dialled=True)
            self._api_port.forward_to((leader.host, leader.api_port, tls) if leader else None)
            for writer in self._relayed:  # A leader that was cut off would never close them.
                writer.transport.abort()
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _router_protocol(self, *, may_relay: bool) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), partial(self._route, may_relay))

    async def _route(
        self, may_relay: bool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serve a connection here or relay it to the leader. During an election it waits."""
        self._waiting.add(writer, writer.transport.abort)
        with suppress(TimeoutError):
            async with asyncio.timeout(OPENING_SECONDS):
                while not (self._router or (may_relay and self.leader)):
                    await self._changed.wait()
        self._waiting.discard(writer)
        if self._router:
            await self._router(reader, writer)
        elif may_relay and (leader := self.leader):
            self._relayed.add(writer)
            try:
                with suppress(ConnectionLost):
                    relay = relay_to(leader.host, leader.router_port, cluster_tls(self._key, dialled=True))
                    await relay(reader, writer)
            finally:
                self._relayed.discard(writer)
        else:
            writer.transport.abort()
