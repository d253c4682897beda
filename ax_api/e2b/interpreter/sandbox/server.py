"""The HTTP API that the `e2b-code-interpreter` packages call. Its argument is the port."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from typing import Annotated, Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, StringConstraints, ValidationError

from .address import VARIABLES_HEADER, VISITOR_HEADER
from .contexts import Context
from .languages import BY_NAME, PYTHON, Language

MAX_REQUEST_BYTES, MAX_HEADER_BYTES = 64 << 20, 64 << 10
# Loaded before the template's snapshot is taken, so that no sandbox waits for them.
WARM_UP = "[__import__(name) for name in ('pandas', 'matplotlib.pyplot', 'e2b_charts')]"

Body = TypeVar("Body", bound=BaseModel)
VariableName = Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")]
VariableValue = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]


class NewContext(BaseModel):
    language: str | None = None
    cwd: str | None = None


class Execution(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[VariableName, VariableValue] | None = None


class Server:
    def __init__(self) -> None:
        self._contexts: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}  # By language.
        self._tasks: set[asyncio.Task[None]] = set()

    async def application(self) -> web.Application:
        await self._default(PYTHON).prepare(WARM_UP)
        application = web.Application(
            client_max_size=MAX_REQUEST_BYTES, handler_args={"max_field_size": MAX_HEADER_BYTES}
        )
        application.add_routes(
            [
                web.get("/health", self._health),
                web.post("/execute", self._execute),
                web.get("/contexts", self._list),
                web.post("/contexts", self._create),
                web.post("/contexts/{id}/restart", self._restart),
                web.delete("/contexts/{id}", self._remove),
            ]
        )
        application.on_cleanup.append(self._remove_all)
        return application

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response("OK")

    async def _execute(self, request: web.Request) -> web.StreamResponse:
        if VISITOR_HEADER in request.headers:
            raise web.HTTPUnauthorized(text="running code needs the sandbox's token in X-Access-Token")
        asked = await _parse(request, Execution)
        lasting = json.loads(request.headers.get(VARIABLES_HEADER, "{}"))
        if asked.context_id and asked.language:
            raise web.HTTPBadRequest(text="give either a context or a language, and not both")
        context = (
            self._find(asked.context_id) if asked.context_id else self._default(_language(asked.language))
        )
        response = web.StreamResponse(headers={"content-type": "application/x-ndjson"})
        await response.prepare(request)
        with suppress(ConnectionError):
            async with aclosing(context.run(asked.code, lasting, asked.env_vars or {})) as events:
                async for event in events:
                    await response.write(json.dumps(event).encode() + b"\n")
        return response

    async def _list(self, _: web.Request) -> web.Response:
        return web.json_response(list(map(_shown, self._contexts.values())))

    async def _create(self, request: web.Request) -> web.Response:
        asked = await _parse(request, NewContext)
        if not os.path.isdir(cwd := os.path.abspath(os.path.expanduser(asked.cwd or "."))):
            raise web.HTTPBadRequest(text=f"{cwd} is not a folder")
        context = self._add(_language(asked.language), cwd)
        await asyncio.shield(self._spawn(context.prepare()))
        return web.json_response(_shown(context))

    async def _restart(self, request: web.Request) -> web.Response:
        await asyncio.shield(self._spawn(self._find(request.match_info["id"]).restart()))
        return web.json_response(None)

    async def _remove(self, request: web.Request) -> web.Response:
        context = self._contexts.pop(self._find(request.match_info["id"]).id)
        if self._defaults.get(context.language.name) is context:
            del self._defaults[context.language.name]
        await asyncio.shield(self._spawn(context.remove()))
        return web.json_response(None)

    async def _remove_all(self, _: web.Application) -> None:
        await asyncio.gather(*(context.remove() for context in self._contexts.values()))

    def _find(self, id: str) -> Context:
        if id != "default" and id not in self._contexts:
            raise web.HTTPNotFound(text=f"context {id} not found")
        return self._contexts.get(id) or self._default(PYTHON)

    def _default(self, language: Language) -> Context:
        if language.name not in self._defaults:
            self._defaults[language.name] = self._add(language, os.getcwd())
        return self._defaults[language.name]

    def _add(self, language: Language, cwd: str) -> Context:
        context = Context(language, cwd, self._spawn)
        self._contexts[context.id] = context
        return context

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


async def _parse(request: web.Request, kind: type[Body]) -> Body:
    # A page in a browser can send any other type to this port without asking first.
    if request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="send the request as application/json")
    try:
        return kind.model_validate_json(await request.read())
    except ValidationError as error:
        first = error.errors()[0]
        raise web.HTTPBadRequest(text=f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _language(name: str | None) -> Language:
    if not (language := BY_NAME.get((name or "").strip().lower())):
        raise web.HTTPBadRequest(text=f"the language {name!r} is not supported: use python or bash")
    return language


def _shown(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language.name, "cwd": context.cwd}


def main() -> None:
    web.run_app(Server().application(), host="127.0.0.1", port=int(sys.argv[1]), handler_cancellation=True)
