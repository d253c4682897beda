"""What the leader knows of its proxies, and what only it can tell them."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import NoneType

import msgspec

from scheduler import WorkerView
from substrate.control.peers.hub import PeerHub
from substrate.errors import Error
from substrate.net.rpc import Rpc
from substrate.proto import control_pb2 as pb
from substrate.storage.secrets import Secrets

REFRESH_SECONDS = 1


class ProxyReport(msgspec.Struct):
    router: str
    worker_prefix: str  # Of the names of its node's workers. Empty on an embedded cluster.
    is_draining: bool
    inbound: int  # Connections that are open.
    outbound: int
    memory: int
    cpu_seconds: float
    calls: dict[str, int]  # By tier, since its last report.
    model_calls: int = 0  # In flight.


class Proxies:
    """`nodes` gives the addresses of the cluster's machines, which no actor may reach."""

    def __init__(
        self, hub: PeerHub, secrets: Secrets, calls_by_tier: dict[str, int], nodes: Callable[[], list[str]]
    ) -> None:
        self._hub, self._secrets, self._calls_by_tier, self._nodes = hub, secrets, calls_by_tier, nodes
        self._latest: dict[Rpc, ProxyReport] = {}
        self._told: dict[Rpc, list[str]] = {}
        self._requests: Counter[Rpc] = Counter()
        self.departures = 0  # Of proxies that had not drained.
        hub.handlers |= {"proxy_report": self._report, "count_calls": self._count, "secret": self._secret}
        hub.on_leave.append(self._forget_departed)

    @property
    def reports(self) -> dict[str, ProxyReport]:
        return {self._hub.names[peer]: report for peer, report in self._latest.items()}

    @property
    def requests(self) -> dict[str, int]:
        """How many each has passed to actors since it linked."""
        return {self._hub.names[peer]: self._requests[peer] for peer in self._latest}

    async def refresh(self) -> None:
        """Have each report now. One that is slow keeps its last report."""

        async def ask(peer: Rpc) -> None:
            with suppress(Error, TimeoutError):
                await asyncio.wait_for(peer.call("report", NoneType), REFRESH_SECONDS)

        await asyncio.gather(*map(ask, self._latest))

    async def drain_beside(self, worker_name: str, workers: list[WorkerView]) -> None:
        """If all the workers of this one's node are drained, wait for its proxies to drain as well."""
        in_use = [view.info.name for view in workers if view.resident_count or not view.draining]
        leaving = [
            peer
            for peer, report in self._latest.items()
            if (prefix := report.worker_prefix) and worker_name.startswith(prefix)
            if not any(name.startswith(prefix) for name in in_use)
        ]
        await asyncio.gather(*(peer.call("drain", NoneType) for peer in leaving))

    def _report(self, peer: Rpc, report: ProxyReport) -> None:
        if peer in self._hub.names:
            self._latest[peer] = report
            self._requests[peer] += sum(report.calls.values())
            if self._told.get(peer) != (nodes := self._nodes()):
                self._told[peer] = nodes
                peer.notify("nodes", nodes)
        self._count(peer, report.calls)

    def _count(self, _: Rpc, calls: dict[str, int]) -> None:
        for tier, count in calls.items():
            self._calls_by_tier[tier] += count

    async def _secret(self, _: Rpc, atespace: str, name: str, key: str) -> str:
        return await self._secrets.text(atespace, pb.SecretKey(name=name, key=key))

    def _forget_departed(self, _: str) -> None:
        for peer in self._latest.keys() - self._hub.names.keys():
            self.departures += not self._latest.pop(peer).is_draining
            del self._told[peer], self._requests[peer]
