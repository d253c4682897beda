"""Keeps builds of gVisor in the store, so that any node can wake a RAM image under the one that wrote it."""

from __future__ import annotations

import asyncio
import logging

import msgspec
from redis.asyncio import Redis

from snapshot import Corrupt, Repository, StoredImage
from substrate.errors import SetupError
from substrate.provision import cache_dir, runsc_cache
from substrate.provision.gvisor import Runsc
from substrate.storage import keys

log = logging.getLogger(__name__)


class StoredBuilds:
    def __init__(self, redis: Redis, repository: Repository) -> None:
        self._redis, self._repository = redis, repository
        self._local: dict[str, Runsc] = {}
        self._fetching = asyncio.Lock()

    async def exchange(self) -> dict[str, str]:
        """Store this node's builds. Maps each id by which a snapshot may name a known build to its own id."""
        for build in await asyncio.to_thread(runsc_cache.all_cached):
            self._local[build.build_id] = build
            try:
                await self._put(build)
            except SetupError as error:  # A read-only cache. This node can still use the build.
                log.warning("cannot store runsc build %s: %s", build.build_id, error)
        binaries = await self._stored()
        binaries |= {build.build_id: build.binary_id for build in self._local.values()}
        by_binary = {binary_id: build_id for build_id, binary_id in binaries.items()}
        return by_binary | {build_id: build_id for build_id in binaries}

    async def get(self, build_id: str) -> Runsc:
        if build_id not in self._local:
            async with self._fetching:
                self._local[build_id] = self._local.get(build_id) or await self._fetch(build_id)
        return self._local[build_id]

    async def check(self, read_data: bool) -> dict[str, Corrupt]:
        """What is wrong with each damaged build in the store."""
        damage = {}
        for build_id in await self._stored():
            try:
                await self._image(build_id).check(read_data=read_data)
            except Corrupt as error:
                damage[build_id] = error
        return damage

    async def names(self) -> list[str]:
        """What the builds are called among the store's images."""
        return [_stored_name(build_id) for build_id in await self._stored()]

    async def _stored(self) -> dict[str, str]:
        stored = msgspec.convert(await self._redis.hgetall(keys.RUNSC_BUILDS), dict[bytes, bytes])
        return {build_id.decode(): binary_id.decode() for build_id, binary_id in stored.items()}

    async def _put(self, build: Runsc) -> None:
        if not await (image := self._image(build.build_id)).exists():
            await image.put(await asyncio.to_thread(runsc_cache.archive_of, build))
        await self._redis.hset(keys.RUNSC_BUILDS, build.build_id, build.binary_id)

    async def _fetch(self, build_id: str) -> Runsc:
        async with self._image(build_id).downloaded(cache_dir()) as archive:
            return await asyncio.to_thread(runsc_cache.keep_archived, build_id, archive)

    def _image(self, build_id: str) -> StoredImage:
        return StoredImage(self._repository, _stored_name(build_id))


def _stored_name(build_id: str) -> str:
    return f"runsc:{build_id}"
