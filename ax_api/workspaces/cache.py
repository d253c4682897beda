"""Prepared Workspaces: made once across all controllers, and deleted when no new Task would use them.

An entry in Redis names the actor that holds the files. Every such actor has a sweep queued from before it
exists, which deletes it once no entry names it. Tasks pin what they were seeded with, so they lose nothing.
"""

from __future__ import annotations

import asyncio
import secrets
from contextlib import suppress
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.exceptions import RedisError

from ax_api.resources.control import ROLE_LABEL, Control, call, if_found, workspace_label
from ax_api.resources.queue import WorkQueue
from ax_api.resources.records import Key, require_readable
from ax_api.workspaces.execution import LINGER_SECONDS
from ax_api.workspaces.preparation import Outcome, Preparation, PreparationRequest
from substrate.errors import Error
from substrate.proto import control_pb2 as pb
from substrate.storage import keys
from substrate.system.singleflight import SingleFlight

PREPARED = "prepared"
UNUSED_SECONDS = 24 * 3600
SUPERSEDED_SECONDS = 3
FAILED_SECONDS = 60

_ACTOR_PREFIX = "ax-workspace-"
_POLL_SECONDS = 0.2
_SWEEP_SECONDS = 30


class PreparedCache:
    def __init__(self, redis: Redis, control: Control, queue: WorkQueue) -> None:
        self._redis: Any = redis
        self._control = control
        self._queue = queue
        self._singleflight: SingleFlight[Outcome] = SingleFlight(LINGER_SECONDS)
        self._making: set[Key] = set()  # The queue's locks tell controllers apart, not callers within one.

    async def get(self, request: PreparationRequest) -> Outcome:
        key = request.atespace, request.content, request.circumstances
        return await self._singleflight.join(key, lambda: self._get(request))

    async def close(self) -> None:
        await self._singleflight.close()

    async def sweep(self, key: Key) -> None:
        content = key.name.removeprefix(_ACTOR_PREFIX).partition("-")[0]
        lock = _lock(key.atespace, content)
        # The lock first: its holder writes the entry before releasing it.
        if await self._queue.is_locked(lock):
            await self._queue.add_later(key, _SWEEP_SECONDS)
        elif (outcome := await self._read(lock)) and outcome.actor == key.name:
            await self._queue.add_later(key, max(await self._redis.ttl(keys.api_record(*lock)), 0) + 1)
        else:
            await self._delete(key)

    async def drop_workspace(self, atespace: str, name: str) -> None:
        for role in ("workspace", "resolver"):
            labels = {ROLE_LABEL: role} | workspace_label(name)
            await call(self._control.DeleteActors(pb.ListRequest(atespace=atespace, labels=labels)))

    async def _get(self, request: PreparationRequest) -> Outcome:
        lock = _lock(request.atespace, request.content)
        earlier = outcome = await self._read(lock)
        while not (outcome and await self._serves(outcome, request, earlier)):
            if lock not in self._making and (made := await self._make_if_free(request, lock, outcome)):
                return made
            await asyncio.sleep(_POLL_SECONDS)
            outcome = await self._read(lock)
        if outcome.succeeded:
            await self._redis.expire(keys.api_record(*lock), UNUSED_SECONDS)
        return outcome

    async def _serves(self, outcome: Outcome, request: PreparationRequest, earlier: Outcome | None) -> bool:
        """Whether `outcome` answers the request. A failure does so only for those who waited for it."""
        if not outcome.succeeded and (outcome == earlier or outcome.circumstances != request.circumstances):
            return False
        actor = pb.Ref(atespace=request.atespace, name=outcome.actor, id=outcome.actor_id)
        return bool(outcome.failure or await if_found(self._control.GetActor(actor)))

    async def _make_if_free(
        self, request: PreparationRequest, lock: Key, seen: Outcome | None
    ) -> Outcome | None:
        self._making.add(lock)
        try:
            if await self._queue.lock(lock) and await self._read(lock) == seen:
                return await self._make(request, lock)
            return None
        finally:
            try:
                await self._unlock(lock)
            finally:
                self._making.discard(lock)

    async def _unlock(self, lock: Key) -> None:
        """Release the lock, with retries: it would block other controllers while this one lives."""
        for _ in range(60):
            with suppress(RedisError):
                return await self._queue.unlock(lock)
            await asyncio.sleep(0.5)
        return None  # Redis was away for so long that the lease has gone, and the lock with it.

    async def _make(self, request: PreparationRequest, lock: Key) -> Outcome:
        actor = Key(PREPARED, request.atespace, f"{_ACTOR_PREFIX}{request.content}-{secrets.token_hex(4)}")
        await self._queue.add_later(actor, _SWEEP_SECONDS)
        outcome = None
        try:
            outcome = await Preparation(self._control, request, actor.name).run()
        finally:
            if outcome is None or outcome.failure:
                with suppress(Error):  # Else the sweep does it.
                    await self._delete(actor, timeout=3)
        lifetime = UNUSED_SECONDS if outcome.succeeded else FAILED_SECONDS
        await self._redis.set(keys.api_record(*lock), msgspec.json.encode(outcome), ex=lifetime)
        if outcome.succeeded:
            await self._supersede(request)
        return outcome

    async def _supersede(self, request: PreparationRequest) -> None:
        lineage = keys.api_lineage(request.atespace, request.lineage)
        previous = await self._redis.set(lineage, request.content, ex=30 * UNUSED_SECONDS, get=True)
        if previous and previous.decode() != request.content:
            lock = _lock(request.atespace, previous.decode())
            if outcome := await self._read(lock):
                await self._redis.expire(keys.api_record(*lock), SUPERSEDED_SECONDS)
                await self._queue.add_later(
                    Key(PREPARED, request.atespace, outcome.actor), SUPERSEDED_SECONDS + 0.1
                )

    async def _delete(self, actor: Key, timeout: float | None = None) -> None:
        ref = pb.Ref(atespace=actor.atespace, name=actor.name)
        await if_found(self._control.DeleteActor(ref, timeout=timeout))

    async def _read(self, lock: Key) -> Outcome | None:
        if (stored := await self._redis.get(keys.api_record(*lock))) is None:
            return None
        outcome = msgspec.json.decode(stored, type=Outcome)
        require_readable(lock, outcome.format)
        return outcome


def _lock(atespace: str, content: str) -> Key:
    return Key("content", atespace, content)
