"""Secrets for a proxy on a node that does not have the servers' `--secrets-dir`."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from redis.asyncio import Redis

from substrate.control.peers.leader_link import HOLD_SECONDS, QUIET_SECONDS, LeaderLink
from substrate.errors import Error, Unavailable
from substrate.proto import control_pb2 as pb
from substrate.storage.secrets import Secrets


class LeadersSecrets(Secrets):
    """Asks the leader at each use, since files are replaced. While there is none, its last answer holds."""

    def __init__(self, redis: Redis, key: bytes, leader: LeaderLink) -> None:
        super().__init__(redis, key)
        self._leader = leader
        self._known: dict[tuple[str, str, str], str] = {}

    async def text(self, atespace: str, source: pb.SecretKey) -> str:
        name = atespace, source.name, source.key
        if (known := self._known.get(name)) is None:
            return await self._ask(name)
        if self._leader.is_linked:
            with suppress(TimeoutError, Unavailable):
                return await asyncio.wait_for(self._ask(name), QUIET_SECONDS)
        await self._leader.wait_for_contact()
        return known

    async def _ask(self, name: tuple[str, str, str]) -> str:
        try:
            text = self._known[name] = await self._leader.call("secret", str, *name, patience=HOLD_SECONDS)
        except Error as error:
            if not isinstance(error, Unavailable):
                self._known.pop(name, None)
            raise
        return text
