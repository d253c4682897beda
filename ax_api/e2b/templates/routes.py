"""The routes that build, list, tag and delete templates."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ax_api.e2b import snapshots
from ax_api.e2b.clients import key_id_of
from ax_api.e2b.templates import catalog, views
from ax_api.e2b.templates.builds import Build, Start
from ax_api.e2b.templates.recipe import check_hash
from ax_api.e2b.templates.uploads import KEPT_SECONDS, Uploads
from ax_api.e2b.web import Failure, client_of, parse, parse_query, reply, rfc3339, state_of, unsupported
from substrate import aio
from substrate.errors import InvalidArgument, NotFound, Unauthenticated

BUILDS_AT_ONCE, MAX_UNFINISHED, MAX_REMEMBERED = 4, 256, 1024  # In each atespace.
LOG_PAGE = 100
UPLOAD = "template upload"

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**24)]


class BuildRequest(msgspec.Struct, rename="camel"):
    name: str = ""
    alias: str = ""  # The name, in older SDKs.
    tags: list[str] | None = None
    cpu_count: Positive | None = None
    memory_mib: Positive | None = msgspec.field(default=None, name="memoryMB")


class Tags(msgspec.Struct):
    tags: list[str]
    target: str = ""
    name: str = ""


class StatusQuery(msgspec.Struct, rename="camel"):
    logs_offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class Templates:
    def __init__(self) -> None:
        self._uploads = Uploads()
        self._builds: defaultdict[str, dict[str, Build]] = defaultdict(dict)
        self._permits = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(BUILDS_AT_ONCE))
        self._expiring: asyncio.Task[Any] | None = None
        one = "/templates/{name:path}"
        self.routes = [
            Route("/v3/templates", self.request_build, methods=["POST"]),
            Route("/template-uploads/{sealed}", self.upload, methods=["PUT"]),
            Route("/templates/aliases/{name:path}", self.get_alias),
            Route("/templates/tags", self.assign_tags, methods=["POST"]),
            Route("/templates/tags", self.remove_tags, methods=["DELETE"]),
            Route(f"{one}/files/{{hash}}", self.get_upload_link),
            Route(f"/v2{one}/builds/{{build}}", self.start_build, methods=["POST"]),
            Route(f"{one}/builds/{{build}}/status", self.get_status),
            Route(f"{one}/builds", self.list_builds),
            Route(f"{one}/tags", self.list_tags),
            Route("/templates", self.list_templates),
            Route("/v2/templates", self.list_templates),
            Route(f"/v2{one}", self.get_template),
            Route(one, self.delete, methods=["DELETE"]),
        ]

    async def request_build(self, request: Request) -> Response:
        client, wanted = await _checked_client(request), await parse(request, BuildRequest)
        name, tag = catalog.split(given := wanted.name or wanted.alias)
        tags = list(dict.fromkeys([tag] * (":" in given) + (wanted.tags or []))) or [tag]
        for each in tags:
            catalog.image_name(name, each)
        builds = self._builds[client.atespace]
        if sum(build.is_running for build in builds.values()) >= MAX_UNFINISHED:
            raise Failure(429, f"the atespace has the maximum number of concurrent builds, {MAX_UNFINISHED}")
        if len(builds) >= MAX_REMEMBERED and (oldest := [id for id in builds if not builds[id].is_running]):
            del builds[oldest[0]]
        build = Build(name, tags, wanted.cpu_count, wanted.memory_mib)
        builds[build.id] = build
        self._expiring = self._expiring or state_of(request).background.keep_running(self._expire)
        return reply(views.names(name) | {"buildID": build.id, "tags": tags}, 202)

    async def get_upload_link(self, request: Request) -> Response:
        client, files_hash = await _checked_client(request), check_hash(request.path_params["hash"])
        permission = f"{key_id_of(client)} {files_hash} {time.time() + KEPT_SECONDS}"
        sealed = state_of(request).keys.seal(UPLOAD, permission)
        url = f"{request.base_url}template-uploads/{sealed}"
        return reply({"present": self._uploads.has(client.atespace, files_hash), "url": url}, 201)

    async def upload(self, request: Request) -> Response:
        """SDKs send no key here, so the URL itself is the permission, until its key ends."""
        fields = (state_of(request).keys.unseal(UPLOAD, request.path_params["sealed"]) or "").split()
        if not fields or float(fields[2]) < time.time():
            raise Unauthenticated("this upload URL is not valid, or has expired")
        client = await state_of(request).clients.by_key_id(fields[0])

        async def chunks() -> AsyncIterator[bytes]:
            await client.cluster()
            async for chunk in request.stream():
                yield chunk
            await client.cluster()  # The key may have ended during the upload.

        await self._uploads.receive(client.atespace, fields[1], chunks())
        return reply({})

    async def start_build(self, request: Request) -> Response:
        client, start = await _checked_client(request), await parse(request, Start)
        if not (build := self._find_build(client, request)):
            raise NotFound("this server knows no such build")
        if start.from_image_registry:
            raise unsupported("a registry's login in a template: run `docker login` on the server")
        if build.is_started:
            raise InvalidArgument("the build has already been started")
        build.is_started = True
        state_of(request).background.start(
            build.run(client, start, self._uploads, self._permits[client.atespace])
        )
        return reply({}, 202)

    async def get_status(self, request: Request) -> Response:
        client, offset = await _checked_client(request), parse_query(request, StatusQuery).logs_offset
        name, build_id = request.path_params["name"], request.path_params["build"]
        build = self._find_build(client, request)
        if not build and not await catalog.find(client, f"{name}:{build_id}"):
            raise NotFound(f"the build {build_id[:80]} was not found")
        lines = build.log[offset : offset + LOG_PAGE] if build else []
        status = {
            "templateID": name,
            "buildID": build_id,
            "status": build.status if build else "ready",
            "logs": [text for _, text in lines],
            "logEntries": [
                {"timestamp": rfc3339(at), "level": "info", "message": text} for at, text in lines
            ],
        }
        return reply(status | ({"reason": build.reason} if build and build.reason else {}))

    async def get_alias(self, request: Request) -> Response:
        client, reference = client_of(request), request.path_params["name"]
        if not (
            await catalog.find(client, reference)
            if ":" in reference
            else await catalog.tags_of(client, reference)
        ):
            raise _missing(reference)
        return reply({"templateID": catalog.split(reference)[0], "public": False})

    async def list_tags(self, request: Request) -> Response:
        return reply([views.tag(each) for each in await _tags(request, request.path_params["name"])])

    async def assign_tags(self, request: Request) -> Response:
        client, wanted = client_of(request), await parse(request, Tags)
        if not (target := await catalog.find(client, wanted.target)):
            raise _missing(wanted.target)
        await catalog.assign(client, target.image, target.name, wanted.tags)
        return reply({"tags": wanted.tags, "buildID": target.build_id}, 201)

    async def remove_tags(self, request: Request) -> Response:
        wanted = await parse(request, Tags)
        tags = await _tags(request, wanted.name)
        await catalog.remove(client_of(request), [each for each in tags if each.tag in wanted.tags])
        return reply(status=204)

    async def list_templates(self, request: Request) -> Response:
        by_name = defaultdict(list)
        for each in await catalog.everything(client_of(request)):
            by_name[each.name].append(each)
        return views.page(request, [views.template(tags) for tags in by_name.values()])

    async def get_template(self, request: Request) -> Response:
        return reply(views.template(await _tags(request, request.path_params["name"])))

    async def list_builds(self, request: Request) -> Response:
        """Those that still have a tag, all of which are ready."""
        builds = views.builds(await _tags(request, request.path_params["name"]))
        statuses, tags = (request.query_params.get(key, "") for key in ("statuses", "tags"))
        builds = [each for each in builds if not tags or set(tags.split(",")) & set(each["tags"])]
        return views.page(request, builds if "ready" in (statuses or "ready").split(",") else [])

    async def delete(self, request: Request) -> Response:
        client, reference = client_of(request), request.path_params["name"]
        if not await snapshots.delete(client, reference):
            name, tag = catalog.split(reference)
            tags = [each for each in await _tags(request, name) if ":" not in reference or each.tag == tag]
            if not tags:
                raise _missing(reference)
            await catalog.remove(client, tags)
        return reply(status=204)

    def _find_build(self, client: aio.Client, request: Request) -> Build | None:
        build = self._builds[client.atespace].get(request.path_params["build"])
        return build if build and build.name == request.path_params["name"] else None

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(KEPT_SECONDS / 10)
            self._uploads.expire()
            for builds in self._builds.values():
                for build in list(builds.values()):
                    if not build.is_running and time.time() - build.changed_at > KEPT_SECONDS:
                        del builds[build.id]


async def _checked_client(request: Request) -> aio.Client:
    """For routes that may make no other call to the cluster, which is what notices a revoked key."""
    await (client := client_of(request)).cluster()
    return client


async def _tags(request: Request, name: str) -> list[catalog.Tagged]:
    if not (tags := await catalog.tags_of(client_of(request), name)):
        raise _missing(name)
    return tags


def _missing(reference: str) -> NotFound:
    return NotFound(f"the template {reference[:200]!r} does not exist")
