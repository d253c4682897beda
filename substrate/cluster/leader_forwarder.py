"""Serves the API and router ports, and follows the leader for what a server cannot do by itself.

Servers of a joined cluster reach each other on two ports of their own, under the cluster's TLS. What
arrives there is never passed on again, so there can be no loop.
"""

from __future__ import annotations

import asyncio
import hmac
import math
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import msgspec

from scheduler import Policy, RedisRecords, Unavailable
from substrate.cluster.front import Front
from substrate.cluster.listeners import Listeners
from substrate.control.api.port import OPENING_SECONDS, ApiPort, Handler, relay_to
from substrate.control.api.server import Handlers
from substrate.errors import ConnectionLost, SetupError
from substrate.net.tls import cluster_tls
from substrate.proxy.inbound.pending import PendingConnections, listen

LEADER_POLL_SECONDS = 0.25
LAST_BYTES_SECONDS = 1


class Peer(msgspec.Struct, frozen=True):
    """What a leader publishes in Redis."""

    host: str
    api_port: int
    router_port: int
    token_digest: str
    serves_peers: bool = False  # Release 0.1.0 does not, so whole connections are relayed to it.


class LeaderForwarder:
    """`front` is None on an embedded cluster, whose one server serves all calls from its term."""

    def __init__(
        self,
        listeners: Listeners,
        sockets: Path,
        key: bytes,
        token: str,
        front: Front | None,
        is_healthy: Callable[[], bool],
    ) -> None:
        self._listeners, self._key, self._front = listeners, key, front
        self.clients_socket = front.api_socket if front else sockets / "api"
        self.terms_socket = sockets / "term" if front else self.clients_socket
        self._api_port = ApiPort(self.clients_socket, is_healthy)
        self._peers_api_port = ApiPort(self.terms_socket, healthy=lambda: False)
        self._relay_port = ApiPort(self.terms_socket, healthy=lambda: False)  # gRPC lacks the cluster's TLS.
        self._routers_stops: list[Callable[[], object]] = []
        self._read_at = -math.inf  # When Redis last answered.
        self._router: Handler | None = None
        self._changed = asyncio.Event()
        self._relayed: set[asyncio.StreamWriter] = set()
        self._waiting = PendingConnections(1 / 4)  # For the router, between two leaders.
        self.started = False
        self.leader: Peer | None = None  # Another server.
        self.leader_has_workers = False
        self._own: Peer | None = None
        if listeners.peers:
            api, router = (sock.getsockname()[1] for sock in listeners.peers)
            digest = hmac.new(key, b"token digest " + token.encode(), "sha256").hexdigest()
            self._own = Peer(listeners.peer_host, api, router, digest, serves_peers=True)

    @property
    def address(self) -> str:
        return msgspec.json.encode(self._own).decode() if self._own else self._listeners.url

    @property
    def is_in_touch(self) -> bool:
        """Whether a joined server hears from the cluster. An election does not change that."""
        assert self._front
        is_cut_off = self._front.peer.leader.is_cut_off and not self._follows_old_leader
        return time.monotonic() - self._read_at < Policy().leader_lease and not is_cut_off

    @property
    def _follows_old_leader(self) -> bool:
        return self.leader is not None and not self.leader.serves_peers

    @asynccontextmanager
    async def open(self, *, routes: bool) -> AsyncIterator[None]:
        """Without `routes`, the router's sockets are left to a proxy."""
        listeners = self._listeners
        entries = [(self._api_port, listeners.api, listeners.router, listeners.tls)]
        if listeners.plain:
            entries.append((self._api_port, *listeners.plain, None))
        if listeners.peers:
            entries.append((self._peers_api_port, *listeners.peers, cluster_tls(self._key, dialled=False)))
        handshakes = PendingConnections(1 / 8)
        async with AsyncExitStack() as cleanup:
            cleanup.callback(self.close_routers)
            for api_port, api, router, tls in entries:
                cleanup.push_async_callback(api_port.close)
                await api_port.listen(api, tls, handshakes)
                protocol = partial(self._router_protocol, may_relay=api_port is self._api_port)
                if routes:
                    self._routers_stops.append(await listen(router, protocol, tls, handshakes))
            if self._front:
                self._front.relay_socket.unlink(missing_ok=True)  # A killed server leaves it behind.
                (relay := socket.socket(socket.AF_UNIX)).bind(str(self._front.relay_socket))
                cleanup.push_async_callback(self._relay_port.close)
                await self._relay_port.listen(relay, None, handshakes)
                cleanup.push_async_callback(self._api_port.let_finish, LAST_BYTES_SECONDS)
            yield

    def close_routers(self) -> None:
        """Accept no more connections on the router's ports."""
        while self._routers_stops:
            self._routers_stops.pop()()

    def authenticated(self, grpc_peer: str) -> None:
        self._api_port.authenticated(grpc_peer)
        self._peers_api_port.authenticated(grpc_peer)

    @asynccontextmanager
    async def leading(self, handlers: Handlers, router: Handler) -> AsyncIterator[None]:
        async with self._front.leader_calls.leading(handlers) if self._front else nullcontext():
            self._router = router
            self._announce()
            try:
                yield
            finally:
                self._router = None

    async def follow(self, records: RedisRecords) -> None:
        """Keep track of whichever other server leads, until cancelled."""
        while True:
            with suppress(Unavailable, TimeoutError):  # The leader may still serve actors that are running.
                async with asyncio.timeout(Policy().leader_lease):
                    self._set_leader(await records.leader())
                    self._read_at = time.monotonic()
                    if self.leader and not self.started:
                        self.leader_has_workers = bool(await records.registrations())
            self._announce()
            await asyncio.sleep(LEADER_POLL_SECONDS)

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
        if self._front and leader != self.leader:
            self.leader = leader
            tls = cluster_tls(self._key, dialled=True)
            api = (leader.host, leader.api_port, tls) if leader else None
            self._front.leader_calls.leader_changed(another_leads=leader is not None)
            self._relay_port.forward_to(api)
            self._api_port.forward_to(api if self._follows_old_leader else None)
            for writer in self._relayed:  # A leader that was cut off would never close them.
                writer.transport.abort()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _router_protocol(self, *, may_relay: bool) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), partial(self._route, may_relay))

    def _handler(self, may_relay: bool) -> Handler | None:
        if may_relay and self._front and self._front.reaches_workers() and not self._follows_old_leader:
            return self._front.router.handle
        return self._router

    async def _route(
        self, may_relay: bool, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serve a connection here or, while parts of release 0.1.0 remain, relay it to the leader."""
        self._waiting.add(writer, writer.transport.abort)
        with suppress(TimeoutError):
            async with asyncio.timeout(OPENING_SECONDS):
                while not (self._handler(may_relay) or (may_relay and self.leader)):
                    await self._changed.wait()
        self._waiting.discard(writer)
        if handler := self._handler(may_relay):
            await handler(reader, writer)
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
