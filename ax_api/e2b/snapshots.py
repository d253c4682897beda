"""E2B's snapshots. Each is a template that was saved from a running sandbox."""

from __future__ import annotations

import re
import secrets
from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ax_api.e2b import bodies, directory, records
from ax_api.e2b.web import client_of, parse_query, reply
from substrate import aio
from substrate.errors import InvalidArgument, NotFound
from substrate.proto import control_pb2 as pb

RECORD = "e2b.dev/snapshot"  # An annotation of the template.
NAME = re.compile(r"[A-Za-z0-9][-\w.]{0,127}(:[-\w.]{1,128})?", re.ASCII)


class Snapshot(msgspec.Struct):
    """Stored as JSON: add fields with defaults."""

    id: str
    named: bool
    sandbox: str
    user: str
    cwd: str
    env: dict[str, str]

    def shown(self) -> dict[str, object]:
        return {"snapshotID": self.id, "names": [self.id] * self.named}


class Query(msgspec.Struct, rename="camel"):
    sandbox_id: str = msgspec.field(name="sandboxID", default="")
    name: str = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 100
    next_token: float = float("inf")  # When the last one of the page before was made.


def template_name(id: str) -> str:
    return f"e2b-snapshot-{records.short_digest(_tagged(id), 24)}"


def snapshot_of(template: pb.Template) -> Snapshot | None:
    try:
        return msgspec.json.decode(template.annotations.get(RECORD, ""), type=Snapshot)
    except msgspec.DecodeError:
        return None


async def delete(client: aio.Client, id: str) -> bool:
    """Whether there was such a snapshot."""
    try:
        await client.delete_template(template_name(id))
    except NotFound:
        return False
    return True


async def create(request: Request) -> Response:
    name = (await bodies.read(request, bodies.Snapshot)).name
    if name and not NAME.fullmatch(name):
        raise InvalidArgument(f"{name[:80]!r} cannot name a snapshot: write NAME or NAME:TAG")
    sandbox, info = await directory.find(client_of(request), request.path_params["id"])
    record, id = sandbox.record, _tagged(name or secrets.token_hex(10))
    snapshot = Snapshot(id, bool(name), info.name, record.user, record.cwd, record.env)
    annotations = {RECORD: msgspec.json.encode(snapshot).decode()}
    await sandbox.actor.save_template(template_name(id), annotations=annotations, replace=True)
    return reply(snapshot.shown(), 201)


async def list_snapshots(request: Request) -> Response:
    query = parse_query(request, Query)
    found = [
        (template.created_at, snapshot)
        for template in await client_of(request).templates()
        if template.created_at < query.next_token
        and (snapshot := snapshot_of(template))
        and query.sandbox_id in ("", snapshot.sandbox)
        and query.name in ("", snapshot.id, snapshot.id.partition(":")[0])
    ]
    page = sorted(found, key=lambda each: -each[0])[: query.limit]
    headers = {"X-Next-Token": repr(page[-1][0])} if len(found) > len(page) else {}
    return reply([snapshot.shown() for _, snapshot in page], headers=headers)


def _tagged(id: str) -> str:
    return id if ":" in id else f"{id}:default"


routes = [
    Route("/sandboxes/{id}/snapshots", create, methods=["POST"]),
    Route("/snapshots", list_snapshots, methods=["GET"]),
]
