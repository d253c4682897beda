"""Templates as E2B's API shows them. No I/O."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from ax_api.e2b.records import ENVD_VERSION
from ax_api.e2b.templates import catalog
from ax_api.e2b.templates.catalog import Tagged
from ax_api.e2b.web import parse_query, reply, rfc3339
from substrate.model.settings import Settings
from substrate.model.specs import DEFAULT_MEMORY_LIMIT


class _Page(msgspec.Struct, rename="camel"):
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 100
    next_token: Annotated[int, msgspec.Meta(ge=0)] = 0


def page(request: Request, items: list[dict[str, Any]]) -> Response:
    wanted = parse_query(request, _Page)
    end = wanted.next_token + wanted.limit
    headers = {"X-Next-Token": str(end)} if end < len(items) else {}
    return reply(items[wanted.next_token : end], headers=headers)


def names(name: str) -> dict[str, Any]:
    return {"templateID": name, "names": [name], "aliases": [name], "public": False}


def tag(tagged: Tagged) -> dict[str, Any]:
    return {"tag": tagged.tag, "buildID": tagged.build_id, "createdAt": rfc3339(tagged.image.created_at)}


def builds(tags: list[Tagged]) -> list[dict[str, Any]]:
    by_id = defaultdict(list)
    for each in tags:
        by_id[each.build_id].append(each)
    return [_build(same[-1]) | {"tags": sorted(each.tag for each in same)} for same in by_id.values()]


def template(tags: list[Tagged]) -> dict[str, Any]:
    """`tags` has the newest first. Sandboxes are not counted."""
    default = next((each for each in tags if each.tag == catalog.DEFAULT_TAG), None)
    return {
        **_build(default or tags[0]),
        **names(tags[0].name),
        **({"defaultBuild": _build(default)} if default else {}),
        "createdAt": rfc3339(tags[-1].image.created_at),
        "updatedAt": rfc3339(tags[0].image.created_at),
        "buildStatus": "ready",
        "buildCount": len({each.build_id for each in tags}),
        "isDefault": False,
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
    }


def _build(tagged: Tagged) -> dict[str, Any]:
    return {
        "buildID": tagged.build_id,
        "status": "ready",
        **dict.fromkeys(("createdAt", "updatedAt", "finishedAt"), rfc3339(tagged.image.created_at)),
        "cpuCount": tagged.number(catalog.CPUS) or os.cpu_count() or 1,
        "memoryMB": tagged.number(catalog.MEMORY) or DEFAULT_MEMORY_LIMIT >> 20,
        "diskSizeMB": Settings.disk_limit >> 20,
        "envdVersion": ENVD_VERSION,
    }
