"""Adds the AX services and a controller to the server."""

from __future__ import annotations

import grpc

from ax_api.controller.hooks import Hook
from ax_api.controller.loop import Controller
from ax_api.controller.metrics import TaskMetrics
from ax_api.controller.tracing import TaskTracing
from ax_api.proto import ax_pb2, ax_pb2_grpc
from ax_api.resources.records import Records
from ax_api.service.api import AXService
from substrate.control.api.extension import Context, Extension


class AXExtension:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._records = Records(context.redis)
        self._hooks: list[Hook] = [
            TaskTracing(context.trace),
        ]

    def add_services(self, server: grpc.aio.Server) -> list[str]:
        service = AXService(self._context, self._records)
        ax_pb2_grpc.add_AXServicer_to_server(service, server)
        ax_pb2_grpc.add_AXExtensionsServicer_to_server(service, server)
        return [each.full_name for each in ax_pb2.DESCRIPTOR.services_by_name.values()]

    async def run(self) -> None:
        metrics = TaskMetrics()
        with metrics.shown_in(self._context.registry):
            await Controller(self._context, self._records, [*self._hooks, metrics]).run()


def create(context: Context) -> Extension:
    return AXExtension(context)
