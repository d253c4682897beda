"""The client for asyncio. It has the methods of the synchronous one, to be awaited."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from typing import Any

from substrate.client.actor import Actor
from substrate.client.asyncio_transport import AsyncioTransport
from substrate.client.client import Client
from substrate.client.endpoint import Endpoint
from substrate.client.process import Process
from substrate.client.shell import Shell
from substrate.client.watching import Change, Watcher
from substrate.model.names import DEFAULT_ATESPACE

__all__ = ["Actor", "Change", "Client", "Process", "Shell", "Watcher", "connect", "local"]


def connect(
    server: str | None = None,
    *,
    token: str | None = None,
    atespace: str = DEFAULT_ATESPACE,
    home: str | os.PathLike[str] | None = None,
) -> Client:
    """A client of a running cluster. Use `await connect()` or `async with connect() as client`."""
    return Client(AsyncioTransport, Endpoint.find(server, token, home), atespace)


@asynccontextmanager
async def local(workers: int = 2, slots: int = 0, **settings: Any) -> AsyncIterator[Client]:
    """A client of a private cluster, which is thrown away at the end with all its actors."""
    # Imported late, so that `import substrate.aio` stays quick.
    from substrate.cluster.launch import ThrowawayCluster

    stack = ExitStack()
    cluster = ThrowawayCluster(workers=workers, slots=slots, **settings)
    starting = asyncio.get_running_loop().run_in_executor(None, stack.enter_context, cluster)
    try:
        await asyncio.shield(starting)
        async with Client(AsyncioTransport, Endpoint.of_home(cluster.home), DEFAULT_ATESPACE) as client:
            yield client
    finally:
        await asyncio.wait([starting])  # A start cannot be cancelled, only undone.
        await asyncio.to_thread(stack.close)
