"""A loopback port for each Task that AX's client asks about, since its calls to `workerIP` name no Task.

A port only relays to the API's gRPC server, which checks each call as usual.
"""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

from ax_api.resources.records import Key
from substrate.errors import ConnectionLost
from substrate.net.sockets import SocketStream, splice

HOST = "127.0.0.1"
MAX_PORTS = 64  # The client connects right after it has asked.


class Addresses:
    def __init__(self, grpc_socket: Path) -> None:
        self._grpc_socket = grpc_socket
        self._listeners: dict[Key, asyncio.Server] = {}  # The latest asked for is last.
        self._opening = asyncio.Lock()
        self._tasks_by_peer: dict[str, Key] = {}

    async def of(self, task: Key) -> str:
        """The HOST:PORT whose connections are about this Task."""
        async with self._opening:
            listener = self._listeners.pop(task, None)
            listener = listener or await asyncio.start_server(partial(self._relay, task), HOST, 0)
            self._listeners[task] = listener
            if len(self._listeners) > MAX_PORTS:
                self._listeners.pop(next(iter(self._listeners))).close()
            return f"{HOST}:{listener.sockets[0].getsockname()[1]}"

    def task_of(self, grpc_peer: str) -> Key | None:
        return self._tasks_by_peer.get(grpc_peer)

    def close(self) -> None:
        while self._listeners:
            self._listeners.popitem()[1].close()

    async def _relay(self, task: Key, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = SocketStream(reader, writer)
        with socket.socket(socket.AF_UNIX) as sock:
            sock.setblocking(False)
            sock.bind("")  # Linux gives it a name, which gRPC reports as each call's peer.
            peer = f"unix-abstract:{sock.getsockname()[1:].decode()}"
            self._tasks_by_peer[peer] = task
            try:
                with suppress(OSError, ConnectionLost):
                    await asyncio.get_running_loop().sock_connect(sock, str(self._grpc_socket))
                    server = SocketStream(*await asyncio.open_unix_connection(sock=sock.dup()))
                    await splice(client, server)
                    await asyncio.gather(client.close(), server.close())
            finally:
                del self._tasks_by_peer[peer]
                client.reset("the connection is over")
