"""Admits requests that name their actor and port in `Host`, as browsers do with a preview URL."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import NamedTuple

import scheduler
from scheduler import Actor
from substrate.errors import InvalidArgument, NotFound, Unauthenticated
from substrate.model import previews
from substrate.model.error_mapping import as_user_error
from substrate.model.previews import SEALED_NAME, Seals
from substrate.proto.control_pb2 import ActorSpec
from substrate.proxy.http.messages import Request, values
from substrate.proxy.inbound.local_origin import LocalOrigin
from substrate.proxy.inbound.routing import Target
from substrate.proxy.interfaces import Authorizer

_EXPIRED = "this preview URL has expired"
# The domain is not compared, so a URL also works through a tunnel, or a server with another setting.
_HOST = re.compile(SEALED_NAME.pattern + rb"\.[-a-z0-9.]+(:[0-9]+)?")


class PreviewHost(NamedTuple):
    authority: bytes
    port: int
    seal: bytes

    @classmethod
    def of(cls, request: Request) -> PreviewHost | None:
        """None for a request that is routed by its `ate-` headers."""
        if values(request.headers, b"ate-target-actor"):
            return None
        found = _HOST.fullmatch(b",".join(values(request.headers, b"host")).lower())
        return cls(found[0], int(found[1]), found[2]) if found else None


class Previews:
    def __init__(self, seals: Seals, get_actor: Callable[[str], Awaitable[Actor]]) -> None:
        self._seals, self._get_actor = seals, get_actor

    @asynccontextmanager
    async def admit(
        self, host: PreviewHost, request: Request, authorizer: Authorizer
    ) -> AsyncIterator[tuple[Target, LocalOrigin]]:
        """Check the host's seal. The block ends with the URL, or with the token that made it."""
        if request.method == b"CONNECT" or not request.target.startswith((b"/", b"*")):
            raise InvalidArgument("a preview URL takes ordinary requests, and is no proxy")
        if not (opened := self._seals.open(host.seal, host.port)):
            raise Unauthenticated("this preview URL is not valid")
        actor_id, expires_at, maker = opened
        if expires_at <= time.time():
            raise Unauthenticated(_EXPIRED)
        actor = await self._find(actor_id)
        previews.check_port(ActorSpec.FromString(actor.spec), host.port)  # It may have got a Model since.
        target = Target(actor.atespace, actor.name, host.port, None, actor.id)
        try:
            async with (
                asyncio.timeout(expires_at - time.time()) as scope,
                authorizer.admit_by_hash(maker, actor.atespace),
            ):
                yield target, LocalOrigin(host.authority, host.port, request.headers, self._seals)
        except TimeoutError:
            if scope.expired():
                raise Unauthenticated(_EXPIRED) from None
            raise

    async def _find(self, id: str) -> Actor:
        try:
            return await self._get_actor(id)
        except scheduler.NotFound:
            raise NotFound("the actor behind this preview URL has been deleted") from None
        except scheduler.SchedulerError as error:
            raise as_user_error(error) or error from None
