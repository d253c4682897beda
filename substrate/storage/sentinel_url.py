"""Parses `redis+sentinel://[USER:PASSWORD@]HOST[:PORT],.../NAME[/DB][?OPTIONS]`."""

from __future__ import annotations

import re
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from redis.asyncio.connection import parse_url

Address = tuple[str, int]

DEFAULT_PORT = 26379
_URL = re.compile(
    r"(?P<scheme>rediss?)\+sentinel://(?P<login>[^/?]*@)?(?P<hosts>[^/?]+)"
    r"/(?P<name>[^/?]+)(?:/(?P<db>\d*))?(?P<query>\?.*)?",
    re.IGNORECASE,
)


class SentinelUrl(NamedTuple):
    sentinels: list[Address]
    name: str  # What the Sentinels call the primary.
    redis_options: dict[str, Any]  # Both are for a connection pool, and lack the host and port.
    sentinel_options: dict[str, Any]


def is_sentinel_url(url: str) -> bool:
    return url.partition("://")[0].lower().endswith("sentinel")


def parse(url: str) -> SentinelUrl:
    """Raises ValueError, which quotes nothing from the URL."""
    if not (found := _URL.fullmatch(url)):
        raise ValueError(
            "for Sentinel, write redis+sentinel://[:PASSWORD@]HOST:PORT,HOST:PORT/NAME[/DB], "
            "or rediss+sentinel://... for TLS"
        )
    part = found.groupdict("")
    options: dict[str, Any] = {**parse_url("{scheme}://{login}host/{db}{query}".format_map(part))}
    del options["host"]
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    tls = {name: value for name, value in options.items() if name.startswith(("ssl_", "connection_class"))}
    sentinels = list(dict.fromkeys(map(_address, part["hosts"].split(","))))
    return SentinelUrl(sentinels, unquote(part["name"]), options, login | tls)


def _address(text: str) -> Address:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname:
            return parts.hostname, parts.port or DEFAULT_PORT
    except ValueError:
        pass
    raise ValueError("each Sentinel must be HOST or HOST:PORT, with commas between them")
