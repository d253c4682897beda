"""Stores unfinished model calls and waits in Redis, encrypted, so that the next server can resume them."""

from __future__ import annotations

import hmac
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from redis.asyncio import Redis

from scheduler import Event
from substrate.net.session import Service, Session, SessionState, Stream
from substrate.proxy.interfaces import SessionTable
from substrate.proxy.outbound.models.calls import CallStream, KeptCall
from substrate.proxy.outbound.waits import KeptWait, Waits
from substrate.storage import keys
from substrate.storage.moment import LoggedKey
from substrate.system.background import Background

NONCE_BYTES = 12
LOST_WITH_SERVER = "a model call was cut because the server was stopped"


class KeptActor(msgspec.Struct):
    session: SessionState
    calls: dict[int, KeptCall]  # By stream.
    waits: dict[int, KeptWait] = {}


class KeptCalls:
    """What the leader has kept, or else the proxy of an embedded cluster."""

    def __init__(self, redis: Redis, key: bytes, *, is_proxy: bool = False) -> None:
        self._redis: Any = redis
        self._key = keys.PROXY_KEPT_CALLS if is_proxy else keys.KEPT_CALLS
        self._stored = LoggedKey(redis, self._key)
        self._cipher = AESGCM(hmac.digest(key, b"kept model calls", "sha256"))

    async def put(self, actors: Mapping[str, KeptActor]) -> None:
        sealed = {}
        for actor, kept in actors.items():
            nonce = os.urandom(NONCE_BYTES)
            sealed[actor] = nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(kept), actor.encode())
        await self._stored.write_pairs("HSET", sealed.items())

    async def forget(self, actor: str) -> None:
        """Delete the actor's calls: when it wakes, and before one is sent, so that none is sent twice."""
        await self._stored.write("HDEL", actor)

    async def load(self) -> dict[str, KeptActor]:
        """Read all stored calls. They remain stored, in case this process ends before their actors wake."""
        found = await self._redis.hgetall(self._key)
        return {
            actor.decode(): msgspec.msgpack.decode(
                self._cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], actor), type=KeptActor
            )
            for actor, sealed in found.items()
        }


class Keeper:
    """Stores a process's unfinished streams as it stops, and goes on with those that it stored before."""

    def __init__(
        self, kept: KeptCalls, sessions: SessionTable, waits: Waits, count_cut: Callable[[str, str], None]
    ) -> None:
        self._kept, self._sessions, self._waits, self._count_cut = kept, sessions, waits, count_cut
        self._restored: set[str] = set()  # Actors whose streams are still stored.
        self._background = Background()

    async def restore(self, resumer: Callable[[KeptCall], Service] | None = None) -> None:
        """Only a proxy has calls, and so a `resumer`."""
        kept = await self._kept.load()
        self._restored = set(kept)
        for actor, each in kept.items():
            services = {id: resumer(call) if resumer else _drop for id, call in each.calls.items()}
            for id, wait in each.waits.items():
                is_ours = wait.request["op"] in self._waits.resumers
                services[id] = self._waits.resumer(wait) if is_ours else _drop
            if not self._sessions.restore(actor, each.session, services) and services:
                if each.calls:
                    self._count_cut(actor, LOST_WITH_SERVER)
                await self._kept.forget(actor)

    async def keep(self, actors: Collection[str], open_calls: Iterable[CallStream] = ()) -> None:
        """Store these actors' unsent calls, undelivered replies and waits."""
        calls: defaultdict[str, dict[int, KeptCall]] = defaultdict(dict)
        for call in open_calls:
            if not call.model:
                calls[call.actor][call.stream.flow.id] = call.kept()
        waits: defaultdict[str, dict[int, KeptWait]] = defaultdict(dict)
        for stream, (actor, wait) in self._waits.open.items():
            waits[actor][stream.flow.id] = wait
        kept = {}
        for actor in actors:
            session = self._sessions.by_actor.get(actor)
            if session and (calls[actor] or waits[actor] or session.has_news):
                session.pause()
                state = session.state({*calls[actor], *waits[actor]})
                kept[actor] = KeptActor(state, calls[actor], waits[actor])
        await self._kept.put(kept)

    def on_event(self, event: Event) -> None:
        if event.kind in ("woke", "deleted") and event.actor.id in self._restored:
            self._restored.remove(event.actor.id)
            self._background.start(self._kept.forget(event.actor.id))


async def _drop(session: Session, stream: Stream, request: dict[str, Any]) -> None:
    stream.reset("the server was stopped")
