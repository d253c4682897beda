"""The built-in MCP server: JSON-RPC over streamable HTTP, with one JSON reply to each request.

It keeps no session, so a client's connection outlives forks, rollbacks and restarts of the server.
"""

from __future__ import annotations

import json
from importlib.metadata import version
from typing import Any

import msgspec

from ax_api.team.caller import Json, TaskCaller
from ax_api.team.tools import TOOLS, offered_to
from substrate.errors import ConnectionLost, Error
from substrate.proxy.http.serve import HttpRequest, HttpResponse

VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32700, -32600, -32601, -32602


class Message(msgspec.Struct):
    jsonrpc: str
    method: str = ""
    id: int | str | None = None
    params: dict[str, Any] | None = None


class RpcError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


async def answer(caller: TaskCaller, request: HttpRequest) -> HttpResponse:
    if request.method != "POST":  # The server has nothing to say unasked, and no session to end.
        return HttpResponse(405, headers={"allow": "POST"})
    try:
        message = msgspec.json.decode(request.body, type=Message)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        code = INVALID_REQUEST if isinstance(error, msgspec.ValidationError) else PARSE_ERROR
        return _reply(None, 400, error={"code": code, "message": f"send one JSON-RPC message: {error}"})
    if message.id is None or not message.method:
        return HttpResponse(202)
    try:
        return _reply(message.id, result=await _result(caller, message.method, message.params or {}))
    except RpcError as error:
        return _reply(message.id, error={"code": error.code, "message": str(error)})


async def _result(caller: TaskCaller, method: str, params: Json) -> Json:
    match method:
        case "initialize":
            asked = params.get("protocolVersion")
            return {
                "protocolVersion": asked if asked in VERSIONS else VERSIONS[-1],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "ax", "version": version("ax-substrate")},
            }
        case "ping":
            return {}
        case "tools/list":
            return {"tools": offered_to(caller.task.resource)}
        case "tools/call":
            return await _call(caller, str(params.get("name")), params.get("arguments") or {})
    raise RpcError(METHOD_NOT_FOUND, f"there is no method {method[:80]!r}")


async def _call(caller: TaskCaller, name: str, arguments: object) -> Json:
    if name not in TOOLS:
        raise RpcError(INVALID_PARAMS, f"there is no tool {name[:80]!r}")
    caller.reports.tool_calls.labels(name).inc()
    try:
        result = await msgspec.convert(arguments, TOOLS[name]).run(caller)
    except ConnectionLost:
        raise
    except (Error, msgspec.ValidationError) as error:  # As a result, so that the model can correct its call.
        return {"content": [{"type": "text", "text": str(error)}], "isError": True}
    if isinstance(result, str):
        return {"content": [{"type": "text", "text": result}], "isError": False}
    text = json.dumps(result, ensure_ascii=False)
    return {"content": [{"type": "text", "text": text}], "structuredContent": result, "isError": False}


def _reply(id: int | str | None, status: int = 200, **outcome: Json) -> HttpResponse:
    return HttpResponse(
        status, json.dumps({"jsonrpc": "2.0", "id": id, **outcome}).encode(), "application/json"
    )
