"""One server's registry, and the port that serves it. Counters outlast the terms in which it leads."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from substrate.control.metrics.e2b_requests import E2BRequests
from substrate.control.metrics.image_cache import read_image_cache
from substrate.control.metrics.operations import Operations
from substrate.net.sockets import SocketStream
from substrate.proxy.http.serve import HttpRequest, HttpResponse, serve_http
from substrate.proxy.inbound.pending import PendingConnections

SCRAPE_SECONDS = 10


class Metrics:
    def __init__(self, read_gauges: Callable[[], Awaitable[Iterable[Metric]]] | None = None) -> None:
        """`read_gauges` gives nothing unless this server leads."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.operations = Operations(self._registry)
        self.e2b = E2BRequests()
        self._read_gauges = read_gauges
        self._scrapers = PendingConnections(1 / 32)

    @asynccontextmanager
    async def serving(self, sock: socket.socket) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._answer, sock=sock)
        try:
            yield
        finally:
            server.close()

    async def render(self) -> bytes:
        families = list(await self._read_gauges()) if self._read_gauges else []
        families.append(GaugeMetricFamily("ax_leader", "Whether this server leads.", bool(families)))
        # Only the scheduler's state has to be read on the loop.
        scrape: Any = SimpleNamespace(
            collect=lambda: [*families, *self._registry.collect(), *self.e2b.collect(), *read_image_cache()]
        )
        return await asyncio.to_thread(generate_latest, scrape)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = SocketStream(reader, writer)
        self._scrapers.add(writer, writer.transport.abort)
        try:
            with suppress(OSError):
                async with asyncio.timeout(SCRAPE_SECONDS):
                    await serve_http(client, self._respond, max_body=4096)
                    await client.close()
        finally:
            self._scrapers.discard(writer)
            writer.close()

    async def _respond(self, request: HttpRequest) -> HttpResponse:
        headers = {"connection": "close"}
        if request.method not in ("GET", "HEAD") or request.path != "/metrics":
            return HttpResponse(404, b"not found: this port serves GET /metrics\n", headers=headers)
        return HttpResponse(200, await self.render(), CONTENT_TYPE_PLAIN_0_0_4, headers)
