"""Answers a Task's sandbox: the paths below `/metadata/v1alpha1/ax/`, and connections that need approval."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from urllib.parse import parse_qsl, unquote

import msgspec

from ax_api.proto import ax_pb2 as ax
from ax_api.resources.control import UID_LABEL, Control
from ax_api.resources.records import Records, TaskRecord
from ax_api.team import mcp, requests
from ax_api.team.approvals import Approvals
from ax_api.team.caller import TaskCaller
from ax_api.team.reports import Reports
from ax_api.team.tree import Tree
from substrate.errors import InvalidArgument, NoCapacityByLimit, NotFound, PermissionDenied
from substrate.proxy.guests import NO_TASK, Guest
from substrate.proxy.http.serve import HttpRequest, HttpResponse

PREFIX = "/metadata/v1alpha1/ax/"
JSON = "application/json"


class ApprovalRequest(msgspec.Struct, forbid_unknown_fields=True):
    action: str


@dataclass(frozen=True)
class Routes:
    records: Records
    approvals: Approvals
    tree: Tree
    control: Control
    reports: Reports

    async def answer(self, guest: Guest, request: HttpRequest) -> HttpResponse | None:
        parts = [unquote(part) for part in request.path.removeprefix(PREFIX).removesuffix("/").split("/")]
        if parts[0] not in ("approvals", "children", "mcp"):
            return None
        if "origin" in request.headers:  # An agent's browser may be showing anybody's page.
            raise PermissionDenied("a web page cannot use the metadata address")
        if not (task := await self._task_of(guest)):
            raise PermissionDenied("only a Task's own sandbox can ask for approvals and children")
        caller = TaskCaller(guest, task, self.approvals, self.tree, self.control, self.reports)
        response = await _route(caller, request, parts)
        # The program's close is how we learn that it has read a decision.
        return replace(response, headers={**response.headers, "connection": "close"})

    async def approve_connection(self, guest: Guest, host: str) -> str | None:
        if not (task := await self._task_of(guest)):
            return NO_TASK
        try:
            decided = await self.approvals.ask_to_connect(guest, task, host)
        except (InvalidArgument, NoCapacityByLimit) as error:
            return str(error)
        if decided.state == requests.APPROVED:
            return None
        return f"{decided.decided_by} denied it" + (f" ({decided.reason[:200]})" if decided.reason else "")

    async def _task_of(self, guest: Guest) -> TaskRecord | None:
        """The Task whose actor this is. A plain fork of that actor has its labels, but another name."""
        record = await self.records.get(ax.Task, guest.actor.atespace, guest.actor.name)
        return record if record and record.intent.uid == guest.actor.labels.get(UID_LABEL) else None


async def _route(caller: TaskCaller, request: HttpRequest, parts: list[str]) -> HttpResponse:
    query = dict(parse_qsl(request.target.partition("?")[2], keep_blank_values=True))
    match request.method, *parts:
        case _, "mcp":
            return await mcp.answer(caller, request)
        case "POST", "approvals":
            return _json(await caller.ask(_action(request.body)))
        case "POST", "children":
            return _json(await caller.create_child(request.body))
        case "GET", "children":
            return _json({"items": await caller.children()})
        case "GET", "children", name:
            return _json(await caller.child(name, wait=_flag(query.get("wait", "false"))))
        case "DELETE", "children", name:
            return _json(await caller.delete_child(name))
        case "GET", "children", name, "logs":
            return HttpResponse(pieces=caller.logs(name, _count(query["tail"]) if "tail" in query else None))
        case "GET", "children", name, "outputs", *path:
            kind = "application/octet-stream" if path else "application/x-tar"
            return HttpResponse(content_type=kind, pieces=caller.outputs(name, "/".join(path)))
    raise NotFound(f"the metadata address has no {request.method} {request.path[:200]}")


def _json(value: object) -> HttpResponse:
    return HttpResponse(body=json.dumps(value).encode() + b"\n", content_type=JSON)


def _action(body: bytes) -> str:
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=ApprovalRequest).action
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f'send {{"action": TEXT}}: {error}') from None


def _flag(text: str) -> bool:
    if text.lower() not in ("true", "1", "", "false", "0"):
        raise InvalidArgument(f"wait must be true or false, not {text[:80]!r}")
    return text.lower() not in ("false", "0")


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise InvalidArgument(f"tail must be a number of lines, not {text[:80]!r}")
    return int(text)
