"""Stores unfinished model calls and waits in Redis, encrypted, so that the next server can resume them."""

from __future__ import annotations

import hmac
import os
from collections.abc import Mapping
from typing import Any

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from redis.asyncio import Redis

from substrate.net.session import SessionState
from substrate.proxy.outbound.models.calls import KeptCall
from substrate.proxy.outbound.waits import KeptWait
from substrate.storage import keys

NONCE_BYTES = 12


class KeptActor(msgspec.Struct):
    session: SessionState
    calls: dict[int, KeptCall]  # By stream.
    waits: dict[int, KeptWait] = {}


class KeptCalls:
    def __init__(self, redis: Redis, key: bytes) -> None:
        self._redis: Any = redis
        self._cipher = AESGCM(hmac.digest(key, b"kept model calls", "sha256"))

    async def put(self, actors: Mapping[str, KeptActor]) -> None:
        sealed = {}
        for actor, kept in actors.items():
            nonce = os.urandom(NONCE_BYTES)
            sealed[actor] = nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(kept), actor.encode())
        if sealed:
            await self._redis.hset(keys.KEPT_CALLS, mapping=sealed)

    async def forget(self, actor: str) -> None:
        """Delete the actor's calls: when it wakes, and before one is sent, so that none is sent twice."""
        await self._redis.hdel(keys.KEPT_CALLS, actor)

    async def load(self) -> dict[str, KeptActor]:
        """Read all stored calls. They remain stored, in case this server ends before their actors wake."""
        found = await self._redis.hgetall(keys.KEPT_CALLS)
        return {
            actor.decode(): msgspec.msgpack.decode(
                self._cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], actor), type=KeptActor
            )
            for actor, sealed in found.items()
        }
