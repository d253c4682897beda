"""Holds clients' open connections while a peer is cut off, since their tokens may have been revoked."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from substrate.control.peers.leader_link import LeaderLink
from substrate.net.sockets import ByteStream
from substrate.proxy.interfaces import Connection, Connector


@dataclass
class HoldingConnector:
    """A `Connector` whose connections pass no bytes, in either direction, until contact returns."""

    connector: Connector
    leader: LeaderLink

    @asynccontextmanager
    async def connect(
        self, atespace: str, name: str, port: int = 0, seen_rollbacks: int | None = None, id: str = ""
    ) -> AsyncIterator[Connection]:
        async with self.connector.connect(atespace, name, port, seen_rollbacks, id) as made:
            yield Connection(_HoldingStream(made.stream, self.leader), made.tier, made.rollbacks)


@dataclass
class _HoldingStream:
    stream: ByteStream
    leader: LeaderLink

    async def read(self) -> bytes:
        data = await self.stream.read()
        await self.leader.wait_for_contact()
        return data

    async def write(self, data: bytes) -> None:
        await self.leader.wait_for_contact()
        await self.stream.write(data)

    def write_eof(self) -> None:
        self.stream.write_eof()

    def reset(self, reason: str) -> None:
        self.stream.reset(reason)
