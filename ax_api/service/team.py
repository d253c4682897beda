"""The service `ax.v1alpha1.AXTeam`: approvals and child Tasks, for callers outside a sandbox."""

from __future__ import annotations

import asyncio

from ax_api.guest_services.targets import Call
from ax_api.proto import ax_pb2 as ax
from ax_api.proto.ax_pb2_grpc import AXTeamServicer
from ax_api.resources.records import EVERY_ATESPACE, Key, Records
from ax_api.resources.validation import problems
from ax_api.team import requests
from ax_api.team.approvals import Approvals
from ax_api.team.tree import Tree
from substrate.control.api.extension import Context
from substrate.errors import InvalidArgument
from substrate.model.names import DEFAULT_ATESPACE


class TeamService(AXTeamServicer):
    def __init__(self, context: Context, records: Records, approvals: Approvals, tree: Tree) -> None:
        self._authorize = context.authorize
        self._records, self._approvals, self._tree = records, approvals, tree

    async def ListApprovals(
        self, request: ax.ListApprovalsRequest, context: Call
    ) -> ax.ListApprovalsResponse:
        atespace = request.atespace or (DEFAULT_ATESPACE if request.name else EVERY_ATESPACE)
        await self._authorize(context, atespace)
        found = await self._approvals.select(atespace, request.name, decided=request.decided)
        return ax.ListApprovalsResponse(approvals=found)

    async def Approve(self, request: ax.DecisionRequest, context: Call) -> ax.Approval:
        return await self._decide(request, context, requests.APPROVED)

    async def Deny(self, request: ax.DecisionRequest, context: Call) -> ax.Approval:
        return await self._decide(request, context, requests.DENIED)

    async def CreateChildTask(self, request: ax.CreateChildTaskRequest, context: Call) -> ax.Task:
        await self._authorize(context, atespace := request.task.metadata.atespace or DEFAULT_ATESPACE)
        if found := problems(request.task):
            raise InvalidArgument(str(found[0]))
        if not (parent := await self._records.get(ax.Task, atespace, request.parent)):
            raise Key.of(ax.Task, atespace, request.parent).not_found()
        return (await self._tree.create(parent, request.task))[0]

    async def _decide(self, request: ax.DecisionRequest, context: Call, state: str) -> ax.Approval:
        caller = await self._authorize(context, atespace := request.atespace or DEFAULT_ATESPACE)
        key = Key.of(ax.Task, atespace, request.name)
        return await asyncio.shield(
            self._approvals.decide(key, request.id, state, request.reason, str(caller))
        )
