"""HTTP requests to an actor, through the router. The only module that needs httpx."""

from __future__ import annotations

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx

from substrate import errors
from substrate.client import arguments
from substrate.client.endpoint import Address
from substrate.client.link import Link

CONNECT_TIMEOUT = 20


def new_client(router: Address, ca_file: str | None, for_asyncio: bool) -> httpx.Client | httpx.AsyncClient:
    return (httpx.AsyncClient if for_asyncio else httpx.Client)(
        trust_env=not router.is_loopback,
        verify=ssl.create_default_context(cafile=ca_file) if ca_file else True,
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=64),
        # All actors share the router's host name, so no cookie may be kept.
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )


@asynccontextmanager
async def exchange(
    link: Link, method: str, path: str, timeout: arguments.Duration | None, options: dict[str, Any]
) -> AsyncIterator[httpx.Response]:
    """Send one request, never twice. The reply is the actor's own; the router's refusals are raised."""
    router = await link.transport.router()
    request = _build(link, router, method, path, arguments.seconds(timeout, "timeout") or None, options)
    try:
        async with AsyncExitStack() as stack:
            async with link.watching() as trailers:
                reply = await stack.enter_async_context(link.transport.http(router, request))
                if errors.ROLLBACKS_KEY in reply.headers:
                    trailers[errors.ROLLBACKS_KEY] = reply.headers[errors.ROLLBACKS_KEY]
                if name := reply.headers.get(errors.ERROR_KEY):
                    await link.transport.read_body(reply)
                    raise errors.by_name(name)(reply.text.strip() or name)
            yield reply
    except httpx.TransportError as error:
        if error.request is not request:
            raise
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            link.transport.forget_router()
            raise errors.Unavailable(f"cannot reach the cluster's router at {router}: {error}") from None
        if isinstance(error, httpx.LocalProtocolError):
            raise errors.InvalidArgument(f"the request is not valid HTTP: {error}") from None
        if isinstance(error, httpx.TimeoutException):
            raise errors.Timeout(
                f"actor {link.name} did not answer in time; the request may have run"
            ) from None
        raise errors.ConnectionLost(
            f"the connection to actor {link.name} broke, and the request may have run: {error!r}"
        ) from None


def _build(
    link: Link, router: Address, method: str, path: str, timeout: float | None, options: dict[str, Any]
) -> httpx.Request:
    if not path.startswith("/"):
        raise errors.InvalidArgument(f"the path {path[:80]!r} must start with '/'")
    limits = httpx.Timeout(timeout, connect=min(timeout or CONNECT_TIMEOUT, CONNECT_TIMEOUT)).as_dict()
    try:
        request = httpx.Request(method, router.url + path, extensions={"timeout": limits}, **options)
    except httpx.InvalidURL as error:
        raise errors.InvalidArgument(f"the path {path[:80]!r} is not valid: {error}") from None
    request.headers["ate-target-actor"] = str(link)
    request.headers["ate-target-id"] = link.id
    request.headers["ate-token"] = link.transport.endpoint.token
    request.headers[errors.ROLLBACKS_KEY] = str(link.rollbacks)
    return request
