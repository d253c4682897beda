"""The methods that concern the cluster as a whole."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.metadata import version
from typing import Protocol

from substrate.control.api.methods.base import Context, Methods
from substrate.control.api.methods.views import show_worker
from substrate.control.metrics.gauges import actors_by_tier
from substrate.control.peers.proxies import Proxies
from substrate.control.workers.boot import all_workers_offer
from substrate.images.oci import platform_name
from substrate.model.settings import Settings
from substrate.model.specs import CPU_LIMITS, IMAGE_USERS, check_seconds
from substrate.proto import control_pb2 as pb

VERSION = version("ax-substrate")


class Stopper(Protocol):
    progress: str

    async def stop(self, request: pb.ShutdownRequest) -> pb.ShutdownReport: ...


@dataclass
class ClusterMethods(Methods):
    settings: Settings
    router_port: int
    e2b_port: int
    shutdown: Stopper
    proxies: Proxies

    async def GetCluster(self, request: pb.Empty, context: Context) -> pb.Cluster:
        caller = self.guard.caller_of(context)
        cluster = pb.Cluster(
            version=VERSION,
            platform=platform_name(),
            router_port=self.router_port,
            e2b_port=self.e2b_port,
            embedded=self.settings.embedded,
            cpu_limits=all_workers_offer(self.scheduler, CPU_LIMITS),
            image_users=all_workers_offer(self.scheduler, IMAGE_USERS),
        )
        if not caller.is_limited:
            stats = self.scheduler.stats()
            cluster.store, cluster.pid = self.settings.store_url, os.getpid()
            cluster.actors_by_state.update({state.value: count for state, count in stats.states.items()})
            cluster.actors_by_tier.update(actors_by_tier(stats))
            cluster.calls_by_tier.update(self.actors.calls_by_tier)
            cluster.queue_depth = stats.queue_depth
            cluster.shutdown_progress = self.shutdown.progress
        return cluster

    async def Shutdown(self, request: pb.ShutdownRequest, context: Context) -> pb.ShutdownReport:
        self.require_administrator(context)
        check_seconds(request.grace, "grace")
        return await self.shutdown.stop(request)

    async def ListWorkers(self, request: pb.Empty, context: Context) -> pb.WorkerList:
        caller = self.guard.caller_of(context)
        atespace = caller.atespace if caller.is_limited else None
        return pb.WorkerList(workers=[show_worker(view, atespace) for view in self.scheduler.workers()])

    async def DrainWorker(self, request: pb.WorkerRef, context: Context) -> pb.Empty:
        self.require_administrator(context)
        await self.scheduler.drain(request.name)
        await self.proxies.drain_beside(request.name, self.scheduler.workers(residents=False))
        return pb.Empty()
