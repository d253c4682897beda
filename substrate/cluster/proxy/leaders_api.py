"""How a joined proxy reaches the leader's gRPC server, which answers AX's guest services."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from substrate.control.peers.leader_link import LeaderLink
from substrate.net.link import HANDSHAKE_SECONDS
from substrate.net.sockets import SocketStream
from substrate.net.tls import cluster_tls
from substrate.system.background import Background


@asynccontextmanager
async def leaders_api(leader: LeaderLink, key: bytes) -> AsyncIterator[SocketStream]:
    """A connection that ends with the link to that leader, since one that is cut off would never close it."""
    host, port = await leader.call("api_address", tuple[str, int])
    link = (await leader.linked()).link
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        server = SocketStream(*await asyncio.open_connection(host, port, ssl=cluster_tls(key, dialled=True)))
    watching = Background().start(link.closed.wait())
    watching.add_done_callback(lambda _: server.reset("the call is over"))
    try:
        yield server
    finally:
        watching.cancel()
