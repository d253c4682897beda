"""The methods that concern the cluster as a whole."""

from __future__ import annotations

import asyncio
import os
from importlib.metadata import version

from substrate.proto import control_pb2 as pb
from substrate.server.control.base import Calls, Context
from substrate.server.control.views import show_worker
from substrate.specs import CPU_LIMITS, IMAGE_USERS

VERSION = version("ax-substrate")


class ClusterCalls(Calls):
    async def GetCluster(self, request: pb.Empty, context: Context) -> pb.Cluster:
        core = self.core
        await core.guard.authorize_call(context, "*")
        stats = core.scheduler.stats()
        return pb.Cluster(
            version=VERSION,
            router_port=core.router_port,
            embedded=core.settings.embedded,
            store=core.settings.store_url,
            pid=os.getpid(),
            actors_by_state={state.value: count for state, count in stats.states.items()},
            queue_depth=stats.queue_depth,
            cpu_limits=core.all_workers_offer(CPU_LIMITS),
            image_users=core.all_workers_offer(IMAGE_USERS),
        )

    async def Shutdown(self, request: pb.ShutdownRequest, context: Context) -> pb.Empty:
        await self.core.guard.authorize_call(context, "*")
        await asyncio.shield(self.core.shut_down(request.force))
        return pb.Empty()

    async def ListWorkers(self, request: pb.Empty, context: Context) -> pb.WorkerList:
        await self.core.guard.authorize_call(context, "*")
        return pb.WorkerList(workers=map(show_worker, self.core.scheduler.workers()))

    async def DrainWorker(self, request: pb.WorkerRef, context: Context) -> pb.Empty:
        await self.core.guard.authorize_call(context, "*")
        await self.core.scheduler.drain(request.name)
        return pb.Empty()

    async def ResolveImage(self, request: pb.ImageRequest, context: Context) -> pb.Image:
        await self.core.guard.authorize_call(context, "*")
        images = self.core.images
        image = await (
            images.add(request.reference) if request.reference else images.get(self.core.default_image)
        )
        return pb.Image(digest=image.digest, user=image.user)
