"""A held TCP connection: a guest's stream joined to a socket that stays open while the actor is parked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from substrate.egress import rules
from substrate.egress.dialer import Outbound
from substrate.egress.visit import Visit
from substrate.router.sockets import SocketStream, splice


@dataclass(eq=False)
class Tunnel:
    """As a `ByteStream`, it is the actor's side."""

    visit: Visit
    host: str
    port: int
    outbound: Outbound

    def require_allowed(self, allowed: Sequence[rules.Rule]) -> None:
        rules.require_match(allowed, self.host, self.port)
        if self.outbound.address:
            rules.check_address(allowed, self.host, self.port, self.outbound.address, allow_loopback=True)

    async def run(self) -> None:
        outside = SocketStream(self.outbound.reader, self.outbound.writer)
        try:
            await self.visit.unless_reset(splice(self, outside))
            await outside.close()
        finally:
            outside.reset("the connection was lost")

    async def read(self) -> bytes:
        data = await self.visit.stream.read()
        await self.visit.reach_out()
        return data

    async def write(self, data: bytes) -> None:
        await self.visit.stream.write(data)

    def write_eof(self) -> None:
        self.visit.stream.write_eof()

    def reset(self, reason: str) -> None:
        self.visit.stream.reset(reason)
