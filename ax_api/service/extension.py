"""Adds the AX services and a controller to the server."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import grpc
from prometheus_client import CollectorRegistry

from ax_api.controller.hooks import Hook
from ax_api.controller.loop import Controller
from ax_api.controller.metrics import TaskMetrics
from ax_api.controller.tracing import TaskTracing
from ax_api.guest_services.files import FileSystemService
from ax_api.guest_services.processes import ProcessService
from ax_api.guest_services.targets import Targets
from ax_api.proto import ax_pb2, ax_pb2_grpc, guest_pb2, guest_pb2_grpc
from ax_api.resources.records import Records
from ax_api.service.api import AXService
from ax_api.service.team import TeamService
from ax_api.team.approvals import Approvals
from ax_api.team.reports import Reports
from ax_api.team.routes import Routes
from ax_api.team.tools import TOOLS
from ax_api.team.tree import Tree
from substrate.control.api.extension import Context, Extension
from substrate.system.background import Background


class AXExtension:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._records = Records(context.redis)
        self._targets, self._background = Targets(context, self._records), Background()
        self._reports = Reports(context, TOOLS)
        self._approvals = Approvals(self._records, self._reports)
        self._tree = Tree(self._records, context.control, self._reports)
        self._hooks: list[Hook] = [TaskTracing(context.trace), self._approvals, self._tree]
        context.guests.add(Routes(self._records, self._approvals, self._tree, context.control, self._reports))

    def add_services(self, server: grpc.aio.Server) -> list[str]:
        service = AXService(self._context, self._records, self._tree, self._targets)
        ax_pb2_grpc.add_AXServicer_to_server(service, server)
        ax_pb2_grpc.add_AXExtensionsServicer_to_server(service, server)
        team = TeamService(self._context, self._records, self._approvals, self._tree)
        ax_pb2_grpc.add_AXTeamServicer_to_server(team, server)
        control = self._context.control
        processes = ProcessService(self._targets, control, self._background)
        guest_pb2_grpc.add_ProcessServiceServicer_to_server(processes, server)
        guest_pb2_grpc.add_FileSystemServiceServicer_to_server(
            FileSystemService(self._targets, control), server
        )
        files = (ax_pb2.DESCRIPTOR, guest_pb2.DESCRIPTOR)
        return [each.full_name for file in files for each in file.services_by_name.values()]

    async def run(self) -> None:
        metrics = TaskMetrics()
        try:
            with self._showing(metrics.registry), self._showing(self._reports.metrics):
                await Controller(self._context, self._records, [*self._hooks, metrics]).run()
        finally:
            self._targets.addresses.close()
            await self._background.cancel()

    @contextmanager
    def _showing(self, metrics: CollectorRegistry) -> Iterator[None]:
        self._context.registry.register(metrics)
        try:
            yield
        finally:
            self._context.registry.unregister(metrics)


def create(context: Context) -> Extension:
    return AXExtension(context)
