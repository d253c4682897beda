"""Decides which actor and port an inbound request goes to, from its `ate-` headers. No I/O."""

from __future__ import annotations

from typing import NamedTuple

from substrate.errors import ROLLBACKS_KEY, InvalidArgument
from substrate.model.names import DEFAULT_ATESPACE, check_name
from substrate.proxy.http.messages import Headers, Request, values


class Target(NamedTuple):
    atespace: str
    name: str
    port: int
    seen_rollbacks: int | None
    id: str


def route_of(request: Request) -> tuple[Target, str]:
    """The request's target, and its token."""
    if request.method == b"CONNECT":
        raise InvalidArgument("the router does not take CONNECT: send the request itself, or an Upgrade")
    ours = [header for header in request.headers if header[0][:4].lower() == b"ate-"]
    actor = _single(ours, "ate-target-actor")
    if not actor:
        raise InvalidArgument("name the actor in the header 'ate-target-actor: ATESPACE/NAME'")
    port = _single(ours, "ate-target-port")
    if port and not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise InvalidArgument(f"ate-target-port {port[:80]!r} is not valid: use a number from 1 to 65535")
    seen = _single(ours, ROLLBACKS_KEY)
    if seen and not (seen.isdecimal() and len(seen) < 19):
        raise InvalidArgument(
            f"{ROLLBACKS_KEY} {seen[:80]!r} is not valid: send the number from an earlier reply"
        )
    id, token = _single(ours, "ate-target-id"), _single(ours, "ate-token")
    return Target(*actor_named(actor), int(port or 0), int(seen) if seen else None, id), token


def actor_named(header: str) -> tuple[str, str]:
    """The atespace and name in an `ate-target-actor` header."""
    atespace, name = header.split("/", 1) if "/" in header else (DEFAULT_ATESPACE, header)
    return check_name(atespace, "atespace"), check_name(name, "actor name")


def _single(headers: Headers, name: str) -> str:
    found = set(values(headers, name.encode()))
    if len(found) > 1:
        raise InvalidArgument(f"the header {name} has several values: send one")
    return found.pop().decode(errors="replace") if found else ""
