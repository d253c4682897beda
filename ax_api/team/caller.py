"""What a program in a Task's sandbox can ask for. It can name only its own Task's children."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from typing import Any

from ax_api.controller import outputs
from ax_api.proto import ax_pb2 as ax
from ax_api.resources import manifests, status
from ax_api.resources.control import Control, ending
from ax_api.resources.records import TaskRecord
from ax_api.resources.render import to_dict
from ax_api.team import requests
from ax_api.team.approvals import Approvals
from ax_api.team.reports import Reports
from ax_api.team.tree import Tree
from substrate.errors import InvalidArgument
from substrate.proto import control_pb2 as pb
from substrate.proxy.guests import Guest

Json = dict[str, Any]


@dataclass(frozen=True)
class TaskCaller:
    guest: Guest
    task: TaskRecord
    approvals: Approvals
    tree: Tree
    control: Control
    reports: Reports

    async def ask(self, action: str) -> Json:
        decided = await self.approvals.ask(self.guest, self.task, action)
        return {"approved": decided.state == requests.APPROVED, "reason": decided.reason}

    async def create_child(self, manifest: bytes) -> Json:
        documents = manifests.decode(manifest, "manifest", self.task.resource.metadata.atespace)
        if len(documents) != 1 or not isinstance(sent := documents[0].resource, ax.Task):
            raise InvalidArgument("send the manifest of one Task, and nothing else")
        child, is_new = await self.tree.create(self.task, sent)
        if is_new:
            self.reports.audit(self.task, "CreateChildTask", sent.metadata.name)
        return to_dict(child)

    async def child(self, name: str, *, wait: bool = False) -> Json:
        child = await self.tree.child(self.task, name)
        if wait and child.resource.status.phase not in status.FINISHED:
            child = await self.guest.wait(self.tree.until_finished(self.task, name))
        return to_dict(child.resource)

    async def children(self) -> list[Json]:
        return [to_dict(child.resource) for child in await self.tree.children(self.task)]

    async def delete_child(self, name: str) -> Json:
        child = await self.tree.delete(self.task, name)
        self.reports.audit(self.task, "DeleteTask", name)
        return to_dict(child.resource)

    async def logs(self, name: str, tail: int | None) -> AsyncGenerator[bytes]:
        child = await self.tree.child(self.task, name)
        if not child.progress.actor_id:
            return
        ref = pb.Ref(atespace=child.resource.metadata.atespace, name=name, id=child.progress.actor_id)
        stream = self.control.ReadLogs(pb.LogsRequest(actor=ref, tail=tail))
        with ending(stream):
            async for chunk in stream:
                yield chunk.data

    async def outputs(self, name: str, path: str) -> AsyncGenerator[bytes]:
        """One file, or with no path, a tar archive of them all."""
        child = await self.tree.child(self.task, name)
        pieces: AsyncIterator[bytes] = (
            outputs.read_file(self.control, child, path)
            if path
            else outputs.read_archive(self.control, child)
        )
        async for piece in pieces:
            yield piece
