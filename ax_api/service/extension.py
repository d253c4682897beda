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
from ax_api.proto import ax_pb2, ax_pb2_grpc
from ax_api.resources.records import Records
from ax_api.service.api import AXService
from ax_api.service.team import TeamService
from ax_api.team.approvals import Approvals
from ax_api.team.reports import Reports
from ax_api.team.routes import Routes
from ax_api.team.tools import TOOLS
from ax_api.team.tree import Tree
from substrate.control.api.extension import Context, Extension


class AXExtension:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._records = Records(context.redis)
        self._reports = Reports(context, TOOLS)
        self._approvals = Approvals(self._records, self._reports)
        self._tree = Tree(self._records, context.control, self._reports)
        self._hooks: list[Hook] = [TaskTracing(context.trace), self._approvals, self._tree]
        context.guests.add(Routes(self._records, self._approvals, self._tree, context.control, self._reports))

    def add_services(self, server: grpc.aio.Server) -> list[str]:
        service = AXService(self._context, self._records, self._tree)
        ax_pb2_grpc.add_AXServicer_to_server(service, server)
        ax_pb2_grpc.add_AXExtensionsServicer_to_server(service, server)
        team = TeamService(self._context, self._records, self._approvals, self._tree)
        ax_pb2_grpc.add_AXTeamServicer_to_server(team, server)
        return [each.full_name for each in ax_pb2.DESCRIPTOR.services_by_name.values()]

    async def run(self) -> None:
        metrics = TaskMetrics()
        with self._showing(metrics.registry), self._showing(self._reports.metrics):
            await Controller(self._context, self._records, [*self._hooks, metrics]).run()

    @contextmanager
    def _showing(self, metrics: CollectorRegistry) -> Iterator[None]:
        self._context.registry.register(metrics)
        try:
            yield
        finally:
            self._context.registry.unregister(metrics)


def create(context: Context) -> Extension:
    return AXExtension(context)
