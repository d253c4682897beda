"""An actor's outbound TCP connection. The outside socket stays open while the actor is parked."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from substrate.model.egress_rules import Address
from substrate.proxy.outbound.connection import OutboundConnection


@dataclass(eq=False)
class Tunnel:
    """The guest's end of the connection, as a `ByteStream` that a replaced activation cannot send on."""

    connection: OutboundConnection
    host: str
    port: int
    address: Address | None
    approved: Collection[str] = ()  # The hosts that a person approved for it.
    sent: int = 0  # Bytes, as the actor sees them.
    received: int = 0

    async def read(self) -> bytes:
        data = await self.connection.stream.read()
        await self.connection.before_send()
        self.sent += len(data)
        return data

    async def write(self, data: bytes) -> None:
        self.received += len(data)
        await self.connection.stream.write(data)

    def write_eof(self) -> None:
        self.connection.stream.write_eof()

    def reset(self, reason: str) -> None:
        self.connection.stream.reset(reason)
