"""Finds servers through the open MCP registry API, v0.1."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx
import msgspec

from substrate.system.singleflight import SingleFlight

MAX_MATCHES = 20
CACHE_SECONDS = 60

_MAX_PAGES = 5
_OFFICIAL = "io.modelcontextprotocol.registry/official"
_LAUNCHERS = {"npm": ("npx", ["-y"], "@"), "pypi": ("uvx", [], "==")}
_TRANSPORTS = {"streamable-http": "http", "sse": "sse"}


class RegistryFailed(Exception):
    """The registry gave no usable answer."""


class _Input(msgspec.Struct, rename="camel"):
    type: str = ""
    name: str = ""
    value: str = ""
    default: str = ""
    is_required: bool = False
    is_secret: bool = False

    @property
    def text(self) -> str:
        """The input's value, or empty if a person has to fill it in."""
        return "" if "{" in (text := self.value or self.default) else text


class _Transport(msgspec.Struct):
    type: str = "stdio"
    url: str = ""
    headers: list[_Input] | None = None


class _Package(msgspec.Struct, rename="camel"):
    registry_type: str = ""
    identifier: str = ""
    version: str = ""
    transport: _Transport | None = None
    runtime_hint: str = ""
    runtime_arguments: list[_Input] | None = None
    package_arguments: list[_Input] | None = None
    environment_variables: list[_Input] | None = None


class Server(msgspec.Struct):
    name: str
    remotes: list[_Transport] | None = None
    packages: list[_Package] | None = None

    @property
    def short_name(self) -> str:
        return re.sub(r"[^-\w]", "-", self.name, flags=re.ASCII)

    def entry(self) -> dict[str, Any] | None:
        """How a harness reaches or starts it, if a sandbox can."""
        for remote in sorted(self.remotes or (), key=lambda each: each.type == "sse"):
            if remote.type in _TRANSPORTS and "{" not in remote.url:
                headers = dict(self._headers(remote))
                reached = {"type": _TRANSPORTS[remote.type], "url": remote.url}
                return reached | ({"headers": headers} if headers else {})
        for package in self.packages or ():
            is_stdio = package.transport is None or package.transport.type == "stdio"
            if package.registry_type in _LAUNCHERS and is_stdio and re.match(r"[@\w]", package.identifier):
                command, options, separator = _LAUNCHERS[package.registry_type]
                pinned = package.identifier + (separator + package.version if package.version else "")
                if package.runtime_hint in ("", command):
                    options = [*options, *_arguments(package.runtime_arguments)]
                entry = {
                    "type": "stdio",
                    "command": command,
                    "args": [*options, pinned, *_arguments(package.package_arguments)],
                }
                variables = {
                    each.name: each.text for each in package.environment_variables or () if each.text
                }
                return entry | ({"env": variables} if variables else {})
        return None

    def _headers(self, remote: _Transport) -> Iterator[tuple[str, str]]:
        """A value that a person must give comes from a variable. A registry cannot choose which."""
        for header in remote.headers or ():
            variable = re.sub(r"\W", "_", f"MCP_{self.name}_{header.name}", flags=re.ASCII).upper()
            if header.text and "$" not in header.text:
                yield header.name, header.text
            elif header.is_required or header.is_secret:
                yield header.name, f"${{{variable}}}" if header.is_required else f"${{{variable}:-}}"


class _Listing(msgspec.Struct):
    server: Server
    meta: dict[str, Any] = msgspec.field(name="_meta", default_factory=dict)

    @property
    def is_deleted(self) -> bool:
        official = self.meta.get(_OFFICIAL)
        return isinstance(official, dict) and official.get("status") == "deleted"


class _Paging(msgspec.Struct, rename="camel"):
    next_cursor: str | None = None


class _Page(msgspec.Struct):
    servers: list[_Listing] | None = None
    metadata: _Paging | None = None


def _arguments(listed: list[_Input] | None) -> Iterator[str]:
    for argument in listed or ():
        if argument.text:
            yield from (argument.name, argument.text) if argument.type == "named" else (argument.text,)


class McpRegistries:
    def __init__(self) -> None:
        self._singleflight: SingleFlight[list[Server]] = SingleFlight()
        self._answers: dict[tuple[str, str, str], tuple[float, list[Server]]] = {}

    async def find(self, url: str, *, query: str = "", name: str = "") -> list[Server]:
        """The server with this name, or those whose names contain the query."""
        key, now = (url, query, name), time.monotonic()
        self._answers = {old: answer for old, answer in self._answers.items() if answer[0] > now}
        if key in self._answers:
            return self._answers[key][1]
        servers = await self._singleflight.join(key, lambda: asyncio.to_thread(_ask, url, query, name))
        self._answers[key] = (now + CACHE_SECONDS, servers)
        return servers


def _ask(url: str, query: str, name: str) -> list[Server]:
    try:
        with httpx.Client(base_url=url, timeout=10, follow_redirects=True) as client:
            listings = _by_name(client, name) if name else _search(client, query)
    except httpx.HTTPStatusError as error:
        raise RegistryFailed(f"the registry answered {error.response.status_code}") from None
    except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
        raise RegistryFailed(f"the registry gave no usable answer: {error}") from None
    return sorted((each.server for each in listings if not each.is_deleted), key=lambda server: server.name)


def _by_name(client: httpx.Client, name: str) -> list[_Listing]:
    reply = client.get(f"/v0.1/servers/{quote(name, safe='')}/versions/latest")
    if reply.status_code == httpx.codes.NOT_FOUND:
        return []
    return [msgspec.json.decode(reply.raise_for_status().content, type=_Listing)]


def _search(client: httpx.Client, query: str) -> list[_Listing]:
    # The API has no fields or tags, so of `mcp.tags:build` only `build` can be asked.
    parameters = {"search": re.sub(r"^[\w.]+:", "", query.strip()), "version": "latest", "limit": "100"}
    listings: list[_Listing] = []
    for _ in range(_MAX_PAGES):
        reply = client.get("/v0.1/servers", params=parameters).raise_for_status()
        page = msgspec.json.decode(reply.content, type=_Page)
        listings += page.servers or ()
        if len(listings) > MAX_MATCHES:
            break
        if not (page.metadata and page.metadata.next_cursor):
            return listings
        parameters["cursor"] = page.metadata.next_cursor
    raise RegistryFailed(f"it matches too many servers (the limit is {MAX_MATCHES}): narrow the query")
