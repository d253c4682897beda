"""Bodies of requests about sandboxes. A setting that we lack is refused, unless it asks for nothing."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

import msgspec
from starlette.requests import Request

from ax_api.e2b import web
from ax_api.e2b.network import Network
from substrate.errors import InvalidArgument

Body = TypeVar("Body", bound=msgspec.Struct)
Seconds = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**32)]

DEFAULT_TIMEOUT = 300


class AutoResume(msgspec.Struct):
    enabled: bool


class Create(msgspec.Struct, rename="camel"):
    template_id: str = msgspec.field(name="templateID")
    timeout: Positive = DEFAULT_TIMEOUT
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    cpu_count: Positive | None = None
    memory_mb: Positive | None = msgspec.field(name="memoryMB", default=None)
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Positive | None = None
    internet: bool | None = msgspec.field(name="allow_internet_access", default=None)
    network: Network | None = None
    secure: bool = True  # Every sandbox is.


class Connect(msgspec.Struct):
    timeout: Seconds = DEFAULT_TIMEOUT
    memory: bool = True


class SetTimeout(msgspec.Struct):
    timeout: Seconds


class Pause(msgspec.Struct, rename="camel"):
    memory: bool = True
    require_healthy_guest: bool = False  # No save succeeds without it.


class Retention(msgspec.Struct, rename="camel"):
    paused_retention_seconds: Positive | None


class Fork(msgspec.Struct):
    count: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 1
    timeout: Positive | None = None


class Snapshot(msgspec.Struct):
    name: str = ""
    memory: bool = True


class NetworkUpdate(msgspec.Struct, rename="camel"):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    internet: bool | None = msgspec.field(name="allow_internet_access", default=None)


async def read(request: Request, kind: type[Body]) -> Body:
    given = await web.parse(request, dict[str, Any])
    _refuse_unknown(given, kind)
    if isinstance(network := given.get("network"), dict):
        _refuse_unknown(network, Network)
        if network.get("exposeLocalhostPorts") is False:
            raise web.unsupported("exposeLocalhostPorts=false")
    if False in (given.get("memory"), given.get("autoPauseMemory")):
        raise web.unsupported("keeping a sandbox's files without its memory")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"the request is not valid: {error}") from None


def _refuse_unknown(given: dict[str, Any], kind: type[msgspec.Struct]) -> None:
    for name, value in given.items():
        if value and name not in kind.__struct_encode_fields__:
            raise web.unsupported(f"the setting {name[:80]} here")
