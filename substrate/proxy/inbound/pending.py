"""Limits connections that have not authenticated yet, so that they cannot use up the file descriptors."""

from __future__ import annotations

import asyncio
import resource
import socket
import ssl
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress

from substrate.system.background import Background

MAX_PENDING = 16_384
HANDSHAKE_SECONDS = 10.0
_ACCEPT_RETRY_SECONDS = 0.1


class PendingConnections:
    """Unauthenticated connections, up to `share` of the open-file limit. Past that, the oldest is closed."""

    def __init__(self, share: float) -> None:
        self.limit = min(MAX_PENDING, int(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * share))
        self._closers: OrderedDict[Hashable, Callable[[], object]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._closers)

    def add(self, connection: Hashable, close: Callable[[], object]) -> None:
        self._closers[connection] = close
        if len(self._closers) > self.limit:
            self._closers.popitem(last=False)[1]()

    def discard(self, connection: Hashable) -> None:
        self._closers.pop(connection, None)


async def listen(
    sock: socket.socket,
    protocol: Callable[[], asyncio.Protocol],
    tls: ssl.SSLContext | None,
    handshakes: PendingConnections,
) -> Callable[[], object]:
    """Serve on a listening socket until the returned function is called, which closes it."""
    loop, background = asyncio.get_running_loop(), Background()
    if not tls:
        return (await loop.create_server(protocol, sock=sock, backlog=4096)).close

    async def shake_hands(client: socket.socket) -> None:
        with suppress(OSError):
            await loop.connect_accepted_socket(
                protocol, client, ssl=tls, ssl_handshake_timeout=HANDSHAKE_SECONDS
            )

    # The event loop's own server shows a connection only after its handshake, so it cannot bound those.
    async def accept() -> None:
        while True:
            try:
                client, _ = await loop.sock_accept(sock)
            except OSError:  # The client has left already, or there is no file descriptor for it.
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            handshake = background.start(shake_hands(client))
            handshakes.add(handshake, handshake.cancel)
            handshake.add_done_callback(handshakes.discard)
            await asyncio.sleep(0)  # So that the handshake owns the socket before it can be cancelled.

    sock.setblocking(False)
    accepting = background.keep_running(accept)
    accepting.add_done_callback(lambda _: sock.close())
    return accepting.cancel
