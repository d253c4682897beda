"""The services `ax.v1alpha1.AX` and `AXExtensions`. They write records, and controllers do the rest."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sized
from contextlib import aclosing
from functools import partial
from typing import Protocol

from ax_api.controller import outputs
from ax_api.controller.dependencies import edit_dependents
from ax_api.controller.translation import image_reference
from ax_api.guest_services.targets import Call, Targets
from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXExtensionsServicer, AXServicer
from ax_api.resources import edits, status
from ax_api.resources.records import EVERY_ATESPACE, Announce, Key, R, Record, Records, TaskRecord, if_present
from ax_api.resources.validation import problems
from ax_api.service.forks import fork
from ax_api.service.watches import watch_tasks
from ax_api.team.tree import Tree
from substrate.control.api.extension import Context
from substrate.control.auth.audit import MAX_BATCH
from substrate.errors import InvalidArgument
from substrate.model.names import DEFAULT_ATESPACE

Listing = ax.ListGatewaysRequest | ax.ListWorkspacesRequest | ax.ListModelsRequest

DEFAULT_PAGE = 50
MAX_FORKS = 1000
_MAX_POSITION = 2**31
_ENDS_A_WATCH = (status.RUNNING, status.COMPLETED, status.FAILED)


class Named(Protocol):
    atespace: str
    name: str


def _check_batch(items: Sized) -> None:
    if len(items) > MAX_BATCH:
        raise InvalidArgument(f"{len(items)} Tasks are too many for one call: the limit is {MAX_BATCH}")


class AXService(AXServicer, AXExtensionsServicer):
    def __init__(self, context: Context, records: Records, tree: Tree, targets: Targets) -> None:
        self._tree, self._targets = tree, targets
        self._authorize = context.authorize
        self._control = context.control
        self._records = records

    async def GetTask(self, request: ax.GetTaskRequest, context: Call) -> ax.Task:
        task = (await self._record(ax.Task, request, context)).resource
        return await self._targets.with_address(task, context)

    async def ListTasks(self, request: ax.ListTasksRequest, context: Call) -> ax.ListTasksResponse:
        offset = min(max(request.offset, 0), _MAX_POSITION)
        limit = min(request.limit, _MAX_POSITION) if request.limit > 0 else DEFAULT_PAGE
        _check_batch(request.names)
        atespace = await self._scope(request, context)
        found = await self._records.select(
            ax.Task, atespace, dict(request.labels), offset, limit, request.names
        )
        return ax.ListTasksResponse(tasks=found)

    async def UpdateTask(self, request: ax.UpdateTaskRequest, context: Call) -> ax.Task:
        return await self._update(request.task, context, edits.replace_task)

    async def UpdateTasks(self, request: ax.UpdateTasksRequest, context: Call) -> ax.UpdateTasksResponse:
        _check_batch(request.tasks)
        changes = {
            await self._admit(task, context): partial(edits.replace_task, sent=task, apply=request.apply)
            for task in request.tasks
        }
        await self._records.edit_all(ax.Task, changes)
        return ax.UpdateTasksResponse()

    async def DeleteTasks(self, request: ax.DeleteTasksRequest, context: Call) -> ax.DeleteTasksResponse:
        _check_batch(request.tasks)
        named = {
            Key.of(ax.Task, await self._enter(one.atespace, context), one.name): one for one in request.tasks
        }
        ending = await self._records.edit_all(
            ax.Task, dict.fromkeys(named, if_present(edits.terminate)), "touched"
        )
        return ax.DeleteTasksResponse(not_found=[named[key] for key, record in ending.items() if not record])

    async def DeleteTask(self, request: ax.DeleteTaskRequest, context: Call) -> ax.DeleteTaskResponse:
        await self._edit_task(request, context, edits.terminate, "touched")
        return ax.DeleteTaskResponse()

    async def SuspendTask(self, request: ax.SuspendTaskRequest, context: Call) -> ax.Task:
        return await self._edit_task(request, context, edits.suspend)

    async def ResumeTask(self, request: ax.ResumeTaskRequest, context: Call) -> ax.Task:
        return await self._edit_task(request, context, lambda record: edits.resume(record, request.boot))

    async def RerunTask(self, request: ax.RerunTaskRequest, context: Call) -> ax.Task:
        return await self._edit_task(request, context, edits.rerun)

    async def ReadOutputs(
        self, request: ax.ReadOutputsRequest, context: Call
    ) -> AsyncIterator[ax.ReadOutputsResponse]:
        record = await self._record(ax.Task, request, context)
        control, path = self._control, request.path
        async for data in (
            outputs.read_file(control, record, path) if path else outputs.read_archive(control, record)
        ):
            yield ax.ReadOutputsResponse(data=data)

    async def WatchTasks(
        self, request: ax.WatchTasksRequest, context: Call
    ) -> AsyncIterator[ax.WatchTaskResponse]:
        atespace = await self._scope(request, context)
        async with aclosing(
            watch_tasks(self._records, atespace, dict(request.labels), request.names)
        ) as changes:
            async for change in changes:
                yield change

    async def ForkTask(self, request: ax.ForkTaskRequest, context: Call) -> ax.ListTasksResponse:
        parent = await self._record(ax.Task, request, context)
        if not 1 <= request.count <= MAX_FORKS:
            raise InvalidArgument(f"count must be from 1 to {MAX_FORKS}, not {request.count}")
        children = await asyncio.shield(fork(self._records, self._control, self._tree, parent, request.count))
        return ax.ListTasksResponse(tasks=children)

    async def WatchTask(
        self, request: ax.WatchTaskRequest, context: Call
    ) -> AsyncIterator[ax.WatchTaskResponse]:
        atespace = await self._enter(request.atespace, context)
        action, sent = "INITIAL", None
        async with aclosing(self._records.follow(ax.Task, atespace, request.name)) as states:
            async for record in states:
                if record and record.resource != sent:
                    sent = record.resource
                    yield ax.WatchTaskResponse(task=sent, action=action)
                    if action == "MODIFIED" and sent.status.phase in _ENDS_A_WATCH and not request.follow:
                        return
                elif not record and request.follow:
                    if sent is None:
                        raise Key.of(ax.Task, atespace, request.name).not_found()
                    yield ax.WatchTaskResponse(task=sent, action="DELETED")
                    return
                action = "MODIFIED"

    async def GetGateway(self, request: ax.GetGatewayRequest, context: Call) -> ax.Gateway:
        return (await self._record(ax.Gateway, request, context)).resource

    async def ListGateways(self, request: ax.ListGatewaysRequest, context: Call) -> ax.ListGatewaysResponse:
        return ax.ListGatewaysResponse(gateways=await self._list(ax.Gateway, request, context))

    async def UpdateGateway(self, request: ax.UpdateGatewayRequest, context: Call) -> ax.Gateway:
        gateway = await self._update(request.gateway, context, edits.replace)
        await self._await_rules(gateway.metadata)
        return gateway

    async def DeleteGateway(
        self, request: ax.DeleteGatewayRequest, context: Call
    ) -> ax.DeleteGatewayResponse:
        await self._delete(ax.Gateway, request, context)
        await self._await_rules(request)
        return ax.DeleteGatewayResponse()

    async def GetWorkspace(self, request: ax.GetWorkspaceRequest, context: Call) -> ax.Workspace:
        return (await self._record(ax.Workspace, request, context)).resource

    async def ListWorkspaces(
        self, request: ax.ListWorkspacesRequest, context: Call
    ) -> ax.ListWorkspacesResponse:
        return ax.ListWorkspacesResponse(workspaces=await self._list(ax.Workspace, request, context))

    async def UpdateWorkspace(self, request: ax.UpdateWorkspaceRequest, context: Call) -> ax.Workspace:
        return await self._update(request.workspace, context, edits.replace)

    async def DeleteWorkspace(
        self, request: ax.DeleteWorkspaceRequest, context: Call
    ) -> ax.DeleteWorkspaceResponse:
        await self._delete(ax.Workspace, request, context)
        return ax.DeleteWorkspaceResponse()

    async def GetModel(self, request: ax.GetModelRequest, context: Call) -> ax.Model:
        return (await self._record(ax.Model, request, context)).resource

    async def ListModels(self, request: ax.ListModelsRequest, context: Call) -> ax.ListModelsResponse:
        return ax.ListModelsResponse(models=await self._list(ax.Model, request, context))

    async def UpdateModel(self, request: ax.UpdateModelRequest, context: Call) -> ax.Model:
        return await self._update(request.model, context, edits.replace)

    async def DeleteModel(self, request: ax.DeleteModelRequest, context: Call) -> ax.DeleteModelResponse:
        await self._delete(ax.Model, request, context)
        return ax.DeleteModelResponse()

    async def _await_rules(self, gateway: Named) -> None:
        """Mark `GatewayReady` as pending on the Gateway's Tasks, before the edit returns."""
        key = Key.of(ax.Gateway, gateway.atespace or DEFAULT_ATESPACE, gateway.name)
        await edit_dependents(self._records, key, edits.touch_rules)

    async def _enter(self, atespace: str, context: Call) -> str:
        await self._authorize(context, atespace or DEFAULT_ATESPACE)
        return atespace or DEFAULT_ATESPACE

    async def _scope(self, request: ax.ListTasksRequest | ax.WatchTasksRequest, context: Call) -> str:
        if request.names and request.atespace in ("", EVERY_ATESPACE):
            raise InvalidArgument("names need one atespace")
        return await self._enter(request.atespace or EVERY_ATESPACE, context)

    async def _record(self, kind: type[R], request: Named, context: Call) -> Record[R]:
        atespace = await self._enter(request.atespace, context)
        if record := await self._records.get(kind, atespace, request.name):
            return record
        raise Key.of(kind, atespace, request.name).not_found()

    async def _list(self, kind: type[R], request: Listing, context: Call) -> list[R]:
        atespace = await self._enter(request.atespace or EVERY_ATESPACE, context)
        return await self._records.select(kind, atespace, dict(request.labels))

    async def _admit(self, sent: R, context: Call) -> Key:
        """Check that the caller may store this resource, and that it is valid."""
        atespace = sent.metadata.atespace or DEFAULT_ATESPACE
        caller = await self._authorize(context, atespace)
        if isinstance(sent, ax.Task):
            sent.ClearField("status")
            # The controller pulls the image with rights of its own, so the caller's are checked here.
            caller.require_image(image_reference(sent.spec))
        if not sent.ByteSize():
            raise InvalidArgument(f"{type(sent).__name__.lower()} is required")
        if found := problems(sent):
            raise InvalidArgument(str(found[0]))
        return Key.of(type(sent), atespace, sent.metadata.name)

    async def _update(self, sent: R, context: Call, replace: Callable[[Record[R] | None, R], Record[R]]) -> R:
        _, atespace, name = await self._admit(sent, context)
        saved = await self._records.edit(type(sent), atespace, name, lambda old: replace(old, sent))
        assert saved
        return saved.resource

    async def _delete(self, kind: type[R], request: Named, context: Call) -> None:
        atespace = await self._enter(request.atespace, context)
        await self._records.edit(kind, atespace, request.name, lambda _: None)

    async def _edit_task(
        self,
        request: Named,
        context: Call,
        change: Callable[[TaskRecord], TaskRecord],
        announce: Announce = "saved",
    ) -> ax.Task:
        atespace = await self._enter(request.atespace, context)
        saved = await self._records.edit(ax.Task, atespace, request.name, if_present(change), announce)
        if saved is None:
            raise Key.of(ax.Task, atespace, request.name).not_found()
        return saved.resource
