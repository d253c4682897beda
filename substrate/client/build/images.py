"""The images that a build reads and makes, and its atespace's cache of steps."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, cast

import msgspec

from substrate.client.transport import Transport
from substrate.errors import NotFound
from substrate.proto import control_pb2 as pb

CACHE_VERSION = 1  # Raise it if the same step comes to give other files.


def cache_key(*inputs: object) -> str:
    return hashlib.sha256(msgspec.json.encode([CACHE_VERSION, inputs], order="deterministic")).hexdigest()


class Images:
    def __init__(self, transport: Transport, atespace: str) -> None:
        self._transport, self._atespace = transport, atespace

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Keep `ax gc` from the atespace's unnamed images."""
        request = pb.ImageRequest(atespace=self._atespace)
        async with aclosing(self._transport.stream("HoldBuildSteps", request)) as hold:
            await anext(hold)
            yield

    async def pin(self, reference: str) -> pb.Image:
        """The image that `reference` names now, pulled if need be."""
        return await self._put(base=reference)

    async def name(self, reference: str, config: pb.ImageConfig, name: str) -> None:
        await self._put(base=reference, config=config, name=name)

    async def remember(self, key: str, reference: str) -> str:
        return (await self._put(base=reference, cache_key=key)).reference

    async def cached(self, key: str) -> str | None:
        request = pb.ImageRequest(atespace=self._atespace, reference=key)
        try:
            return cast(pb.Image, await self._transport.call("GetCachedImage", request)).reference
        except NotFound:
            return None

    async def _put(self, **fields: Any) -> pb.Image:
        request = pb.PutImageRequest(atespace=self._atespace, **fields)
        return cast(pb.Image, await self._transport.call("PutImage", request))
