"""The route that lists sandboxes, a page at a time."""

from __future__ import annotations

from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ax_api.e2b import directory, records, views
from ax_api.e2b.records import Record
from ax_api.e2b.web import client_of, parse_query, reply
from substrate import ActorInfo, aio
from substrate.errors import InvalidArgument

LABELS = {records.RECORD: records.LABEL_VALUE}
STATES = {"running", "paused"}


class Query(msgspec.Struct, rename="camel"):
    metadata: str = ""
    template: str = ""
    started_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    order: Literal["asc", "desc"] = "desc"
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 100
    next_token: str = ""  # The last id of the page before, a dot, and the cluster's token for its page.


async def list_sandboxes(request: Request) -> Response:
    client, query = client_of(request), parse_query(request, Query)
    states = {state for given in request.query_params.getlist("state") for state in given.split(",")}
    if states - STATES:
        raise InvalidArgument(f"a state is running or paused, not {min(states - STATES)[:80]!r}")
    metadata = {
        unquote(key): unquote(value) for key, value in parse_qsl(query.metadata, keep_blank_values=True)
    }

    def is_wanted(info: ActorInfo, record: Record) -> bool:
        return (
            views.state(info) in (states or STATES)
            and metadata.items() <= record.metadata.items()
            and query.template in ("", record.template, record.alias)
            and (not query.started_after or info.created_at >= query.started_after.timestamp())
        )

    page: list[object] = []
    following = ""
    async for info, token in (_newest_first if query.order == "desc" else _oldest_first)(
        client, query.next_token
    ):
        if (record := records.record_of(info)) and is_wanted(info, record):
            if len(page) == query.limit:
                return reply(page, headers={"X-Next-Token": following})
            page.append(views.listed(request, info, record))
            following = f"{info.name}.{token}"
    return reply(page)


async def _newest_first(client: aio.Client, position: str) -> AsyncIterator[tuple[ActorInfo, str]]:
    after, _, token = position.partition(".")
    while True:
        page, following = await client.list_page(LABELS, token)
        for info in page:
            if info.name > after:
                yield info, token
        if not (token := following):
            return


async def _oldest_first(client: aio.Client, position: str) -> AsyncIterator[tuple[ActorInfo, str]]:
    before = position.partition(".")[0]
    for info in reversed([info async for info in directory.scan(client, LABELS)]):
        if not before or info.name < before:
            yield info, ""


routes = [Route("/v2/sandboxes", list_sandboxes, methods=["GET"])]
