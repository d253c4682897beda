"""What a server of a joined cluster serves by itself, whether or not it leads: streams into actors."""

from __future__ import annotations

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from redis.asyncio import Redis

from scheduler import Actor, State
from snapshot import Repository
from substrate.control.actors.streams import ActorStreams
from substrate.control.api.front import FrontApi
from substrate.control.api.interceptor import CallInterceptor
from substrate.control.api.methods.entries import EntryMethods
from substrate.control.api.methods.files import FileMethods
from substrate.control.api.methods.processes import ProcessMethods
from substrate.control.api.methods.python_actors import CallMethods
from substrate.control.api.passing_on import LeaderCalls
from substrate.control.auth.audit import AuditLog
from substrate.control.auth.guard import Guard
from substrate.control.metrics.operations import Operations
from substrate.control.peers.holding import HoldingConnector
from substrate.control.peers.peer import Peer
from substrate.control.peers.shared import Shared
from substrate.control.workers.python_calls import PythonCalls
from substrate.model.previews import Seals
from substrate.model.settings import Settings
from substrate.proxy.inbound.guest_services import GuestServices, local_api
from substrate.proxy.inbound.previews import Previews
from substrate.proxy.inbound.router import Router
from substrate.system.background import Background
from substrate.traces.recorder import Traces

DRAIN_SECONDS, HANDOVER_SECONDS = 15, 3
COUNT_SECONDS = 0.5


class _PeerStreams(ActorStreams):
    def __init__(self, peer: Peer, traces: Traces) -> None:
        super().__init__(peer.scheduler, peer.attachments, peer.open_calls, traces)
        self._leader = peer.leader

    async def is_paused(self, actor: Actor) -> bool:
        """Only the leader knows of a suspend or resume that has not finished."""
        return actor.state is not State.RUNNING and await self._leader.call("is_paused", bool, actor.id)


class Front:
    def __init__(
        self, settings: Settings, key: bytes, token: str, redis: Redis, repository: Repository, sockets: Path
    ) -> None:
        python_calls = PythonCalls(enabled=settings.runs_python_actors)
        peer = self.peer = Peer(f"server-{secrets.token_hex(6)}", key, redis, python_calls)
        guard = self._guard = Guard(token, redis, no_auth=settings.no_auth)
        self._shared = Shared(peer, redis, guard)
        self._streams = _PeerStreams(peer, self._shared.traces)
        shared = guard, self._streams, peer.scheduler
        self._methods = [
            FileMethods(*shared, repository),
            EntryMethods(*shared),
            ProcessMethods(*shared),
            CallMethods(*shared, peer.sessions, python_calls),
        ]
        self.api_socket, self.relay_socket = sockets / "api", sockets / "relay"
        services = GuestServices(self._streams.find, partial(local_api, self.api_socket))
        previews = Previews(Seals(key), peer.scheduler.get_for_request)
        self.router = Router(HoldingConnector(self._streams, peer.leader), guard, previews, services)
        self.leader_calls = LeaderCalls(self.relay_socket)
        self._counted: Counter[str] = Counter()
        self._background = Background()

    def reaches_workers(self) -> bool:
        return self.peer.links.reach_all

    @asynccontextmanager
    async def serving(
        self,
        socket_path: Path,
        audit: AuditLog,
        operations: Operations,
        on_authenticated: Callable[[str], None],
        is_healthy: Callable[[], bool],
    ) -> AsyncIterator[None]:
        """Open calls and requests get `DRAIN_SECONDS` after the block has ended."""
        interceptor = CallInterceptor(self._guard, audit, operations, on_authenticated, lambda: "")
        api = FrontApi(self._methods, interceptor, self.leader_calls, self.reaches_workers, is_healthy)
        async with AsyncExitStack() as cleanup:
            await self._shared.start()
            self.peer.start()
            cleanup.push_async_callback(self.peer.stop)
            cleanup.push_async_callback(self._shared.stop)
            self._background.keep_running(self._keep_counting)
            cleanup.push_async_callback(self._background.cancel)
            await api.start(socket_path)
            try:
                yield
            finally:
                await asyncio.gather(api.drain(DRAIN_SECONDS), self._drain_router())
                await self._hand_over_traces()

    async def _drain_router(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.router.drain(), DRAIN_SECONDS)
        await self.router.close()

    async def _hand_over_traces(self) -> None:
        """The next leader may still be taking over."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HANDOVER_SECONDS):
                while not await self._shared.flush():
                    await asyncio.sleep(COUNT_SECONDS)

    async def _keep_counting(self) -> None:
        while True:
            await asyncio.sleep(COUNT_SECONDS)
            if self.peer.leader.is_linked and (new := Counter(self._streams.calls_by_tier) - self._counted):
                self.peer.leader.notify("count_calls", dict(new))
                self._counted += new
