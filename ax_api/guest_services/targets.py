"""Which Task a call is about, and whether the call may reach into it."""

from __future__ import annotations

import copy
from typing import Any, TypeAlias

import grpc

from ax_api.guest_services.addresses import Addresses
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import status
from ax_api.resources.records import Key, Records, task_key
from substrate.control.api.extension import Context
from substrate.control.auth.guard import ANONYMOUS
from substrate.errors import InvalidArgument, PermissionDenied, StartFailed
from substrate.proto import control_pb2 as pb
from substrate.proxy.inbound.routing import actor_named

Call: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Targets:
    def __init__(self, context: Context, records: Records) -> None:
        self._context, self._records = context, records
        self.addresses = Addresses(context.grpc_socket)

    async def with_address(self, task: ax.Task, call: Call) -> ax.Task:
        """The Task, with a `workerIP` for AX's client. That sends no token, so other callers open no port."""
        is_open = task.spec.debug and task.status.phase == status.RUNNING
        if is_open and await self._context.authorize(call, task.metadata.atespace) is ANONYMOUS:
            task = copy.deepcopy(task)
            task.status.worker_ip = await self.addresses.of(task_key(task))
        return task

    async def enter(self, call: Call, change: str = "") -> pb.Ref:
        """The Task's actor. `change` is the method to audit, since the request itself names no Task."""
        key = self.addresses.task_of(call.peer()) or _named(call)
        caller = await self._context.authorize(call, key.atespace)
        if not (record := await self._records.get(ax.Task, key.atespace, key.name)):
            raise key.not_found()
        task = record.resource
        if not task.spec.debug:
            raise PermissionDenied(f'this needs `debug: true` in the spec of task "{key.name}"')
        if not task.status.actor or task.status.phase in (status.PENDING, status.TERMINATING):
            raise StartFailed(f'task "{key.name}" is {task.status.phase}, with no sandbox to enter')
        if change:
            self._context.audit(str(caller), change, {"atespace": key.atespace, "name": key.name}, "allowed")
        return pb.Ref(
            atespace=key.atespace, name=task.status.actor, keep_suspended=True, unless_suspended=True
        )


def _named(call: Call) -> Key:
    named = {str(value) for name, value in call.invocation_metadata() or () if name == "ate-target-actor"}
    if len(named) != 1:
        raise InvalidArgument("name one Task in the header 'ate-target-actor: ATESPACE/NAME'")
    return Key.of(ax.Task, *actor_named(named.pop()))
