"""The leader's end of its links to peers. It wakes actors for them, and keeps their records fresh."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from types import NoneType
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import RedisError

import scheduler
from scheduler import ActivationId, Actor, Event, Grant, Scheduler, WorkerInfo
from substrate.control.peers.leader_link import CUT_OFF_SECONDS, POLL_SECONDS
from substrate.control.peers.roster import Roster
from substrate.errors import Error
from substrate.net.link import Link
from substrate.net.rpc import Rpc
from substrate.net.tls import link_tls
from substrate.storage import keys
from substrate.system.background import Background, is_cancelled

BEAT_SECONDS, PUBLISH_SECONDS = 0.25, 2
_UNSHARED_EVENTS = ("frozen", "usage")


class PeerHub:
    """Other parts add to `handlers` the methods that they serve to peers.

    `is_sole` says that no other server can lead, so that this one speaks for the cluster even without Redis.
    """

    def __init__(self, key: bytes, redis: Redis, scheduler: Scheduler, *, is_sole: bool = False) -> None:
        self._is_sole = is_sole
        self._key, self._redis, self._scheduler = key, redis, scheduler
        self.names: dict[Rpc, str] = {}  # The peers that are linked now.
        self.on_join: list[Callable[[Rpc], None]] = []
        self._caught_up: dict[str, Rpc] = {}  # By name.
        self._roster = Roster(redis, self._caught_up)
        self.on_leave: list[Callable[[str], None]] = [self._roster.on_leave]  # With the peer's name.
        self.handlers: dict[str, Callable[..., Any]] = {
            "hello": self._hello,
            "echo": self._echo,
            "watch": self._watch,
            "unwatch": self._unwatch,
            "lookup": self._lookup,
            "get": self._get,
            "acquire": self._acquire,
            "touch": self._touch,
            "expect_idle": self._expect_idle,
            "wake_for_data": self._wake_for_data,
            "sandbox_lost": self._sandbox_lost,
            "annotate": self._annotate,
            "checkpoint": self._checkpoint,
        }
        self._watchers: dict[str, set[Rpc]] = {}
        self._watched: dict[Rpc, set[str]] = {}
        self._has_stopped = False
        self._background = Background()

    async def start(self, host: str) -> None:
        """Listen on `host`, and publish the address. Requires that this server leads."""
        await self._roster.awaited()  # Before any can link.
        tls = link_tls(self._key, host, dialled=False)
        server = await asyncio.get_running_loop().create_server(self._accept, host, 0, ssl=tls)
        self._background.keep_running(self._keep_beating).add_done_callback(lambda _: server.close())
        self.address = f"{host}:{server.sockets[0].getsockname()[1]}"
        self._background.keep_running(self._keep_publishing)

    async def stop(self) -> None:
        self._has_stopped = True
        await self._background.cancel()

    async def holders(self, actor_id: str) -> list[str] | None:
        """The peers that may hold connections for an actor, if known. Actors wake before we have started."""
        if (awaited := await self._roster.awaited()) is None:
            return None
        return [*awaited, *(self.names[peer] for peer in self._watchers.get(actor_id, ()))]

    def broadcast(self, method: str, *arguments: object) -> None:
        for peer in self.names:
            peer.notify(method, *arguments)

    async def sync(self, actor_id: str | None = None, *, even_unlinked: bool = False) -> None:
        """Wait until the linked peers, or those that know an actor, have had all that was sent to them.

        With `even_unlinked`, also wait until each other peer has caught up, or has failed closed.
        """
        if actor_id and even_unlinked:  # Any peer may have just read the record, and not have said so yet.
            await asyncio.gather(*(self._refresh(peer, actor_id) for peer in self.names))
            actor_id = None
        # One that has read nothing for this long has failed closed, and reads our messages in order.
        with suppress(TimeoutError):
            async with asyncio.timeout(CUT_OFF_SECONDS):
                while True:
                    is_anyone_missing = even_unlinked and await self._roster.is_anyone_missing()
                    peers = self.names if actor_id is None else self._watchers.get(actor_id, ())
                    answers = await asyncio.gather(*map(_answers, peers))
                    if not even_unlinked or (all(answers) and not is_anyone_missing):
                        return
                    await asyncio.sleep(POLL_SECONDS)

    def on_write(self, actor: Actor) -> None:
        for peer in self._watchers.get(actor.id, ()):
            peer.notify("record", actor)

    def on_event(self, event: Event) -> None:
        if event.kind not in _UNSHARED_EVENTS:
            for peer in self._watchers.get(event.actor.id, ()):
                peer.notify("event", event.actor.id, event.kind, event.detail)

    def _accept(self) -> Link:
        peer = Rpc(self._key, self.handlers, dialled=False)
        if self._has_stopped:  # It was accepted just before.
            peer.link.close()
        else:
            self._background.start(self._serve(peer)).add_done_callback(lambda _: peer.link.close())
        return peer.link

    async def _serve(self, peer: Rpc) -> None:
        try:
            await peer.run()
        finally:
            self._unwatch(peer, list(self._watched.get(peer, ())))
            self._watched.pop(peer, None)
            if name := self.names.pop(peer, None):
                if self._caught_up.get(name) is peer:
                    del self._caught_up[name]
                for callback in self.on_leave:
                    callback(name)

    async def _keep_publishing(self) -> None:
        """Again and again, since a deposed leader's late write may replace ours."""
        while not is_cancelled():
            with suppress(RedisError, OSError):
                if self._scheduler.available:
                    await self._redis.set(keys.PEER_HUB, self.address)
                    await self._roster.strike_off()
            await asyncio.sleep(PUBLISH_SECONDS)

    async def _keep_beating(self) -> None:
        known: list[WorkerInfo] = []
        while True:
            if (workers := self._scheduler.worker_infos()) != known:
                self.broadcast("workers", known := workers)
            if self._is_sole or self._scheduler.available:
                self.broadcast("beat")
            if not self._scheduler.available:
                self._roster.restart_waits()
            await asyncio.sleep(BEAT_SECONDS)

    # What peers call

    def _hello(self, peer: Rpc, name: str, actor_ids: list[str]) -> None:
        self.names[peer], self._watched[peer] = name, set()
        peer.notify("workers", self._scheduler.worker_infos())
        for callback in self.on_join:
            callback(peer)
        self._background.start(self._catch_up(peer, name, self._watch_each(peer, actor_ids)))

    async def _catch_up(self, peer: Rpc, name: str, refreshes: list[asyncio.Task[None]]) -> None:
        await asyncio.gather(self._roster.admit(name), *refreshes)
        if not peer.link.closed.is_set():
            self._caught_up[name] = peer
            peer.notify("caught_up")

    def _watch(self, peer: Rpc, actor_ids: list[str]) -> None:
        self._watch_each(peer, actor_ids)

    def _watch_each(self, peer: Rpc, actor_ids: list[str]) -> list[asyncio.Task[None]]:
        self._watched[peer].update(actor_ids)
        for id in actor_ids:
            self._watchers.setdefault(id, set()).add(peer)
        return [self._background.start(self._refresh(peer, id)) for id in actor_ids]

    async def _refresh(self, peer: Rpc, actor_id: str) -> None:
        try:
            peer.notify("record", await self._scheduler.get_by_id(actor_id))
        except scheduler.NotFound:
            peer.notify("event", actor_id, "deleted", "")
        except scheduler.SchedulerError:
            peer.link.close()  # It must not trust its copy.

    def _unwatch(self, peer: Rpc, actor_ids: list[str]) -> None:
        for id in self._watched.get(peer, set()) & set(actor_ids):
            self._watched[peer].remove(id)
            self._watchers[id].remove(peer)
            if not self._watchers[id]:
                del self._watchers[id]

    async def _echo(self, _: Rpc) -> None:
        """Its reply comes after all that was sent before."""

    async def _lookup(self, _: Rpc, atespace: str, name: str) -> str:
        with suppress(scheduler.NotFound):
            return await self._scheduler.lookup(atespace, name)
        return ""

    async def _get(self, _: Rpc, actor_id: str) -> list[Actor]:
        with suppress(scheduler.NotFound):
            return [await self._scheduler.get_by_id(actor_id)]
        return []

    @asynccontextmanager
    async def _acquire(self, _: Rpc, actor_id: str) -> AsyncIterator[Grant]:
        async with self._scheduler.acquire(actor_id) as grant:
            yield grant

    def _touch(self, _: Rpc, calls: dict[str, int]) -> None:
        for id, count in calls.items():
            self._scheduler.touch(id, count)

    def _expect_idle(self, _: Rpc, actor_id: str, seconds: float) -> None:
        self._scheduler.expect_idle(actor_id, seconds)

    def _wake_for_data(self, _: Rpc, actor_id: str, request: bool) -> None:
        self._scheduler.wake_for_data(actor_id, request=request)

    def _sandbox_lost(self, _: Rpc, activation_id: ActivationId, reason: str) -> None:
        self._scheduler.sandbox_lost(activation_id, reason)

    async def _annotate(self, _: Rpc, actor_id: str, annotations: dict[str, str]) -> Actor:
        return await self._scheduler.update(actor_id, annotations=annotations)

    async def _checkpoint(self, _: Rpc, actor_id: str, keep: bool) -> str:
        return await self._scheduler.checkpoint(actor_id, keep=keep)


async def _answers(peer: Rpc) -> bool:
    with suppress(Error):
        await peer.call("beat", NoneType)
        return True
    return False
