"""Images are kept in the store, so that any node, at any later time, can restore what ran on them."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from functools import partial

from snapshot import Repository, StoredImage
from substrate.images import Image, ImageCache
from substrate.images.saved import is_archive
from substrate.provision import cache_dir
from substrate.system.singleflight import SingleFlight

log = logging.getLogger(__name__)

TAG_SECONDS = 30  # How long a registry's answer is used before it is asked again.


class StoredImages:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._cache = ImageCache()
        self._known: dict[str, Image] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._pulls: SingleFlight[Image] = SingleFlight()
        self._resolved: dict[str, tuple[float, Image]] = {}  # By reference, with the time.

    async def add(self, reference: str) -> Image:
        """Pull and store an image. An empty reference is the default image."""
        resolved_at, image = self._resolved.get(reference, (0.0, None))
        if image and time.monotonic() - resolved_at < TAG_SECONDS and image.rootfs.is_dir():
            return image
        return await self._pulls.join(reference, lambda: self._add(reference))

    async def get(self, digest: str) -> Image:
        if (image := self._known.get(digest)) and image.rootfs.is_dir():
            return image
        async with self._locks[digest]:
            image = self._known[digest] = self._cache.find(digest) or await self._fetch(digest)
        return image

    async def has(self, digest: str) -> bool:
        return digest in self._known or await StoredImage(self._repository, digest).exists()

    async def _add(self, reference: str) -> Image:
        pull = partial(self._cache.pull, reference, log.info) if reference else self._cache.default
        image = await asyncio.to_thread(pull)
        if not await self.has(image.digest):
            await StoredImage(self._repository, image.digest).put(image.archive)
        self._known[image.digest] = image
        if not is_archive(reference):
            self._resolved[reference] = time.monotonic(), image
        return image

    async def _fetch(self, digest: str) -> Image:
        async with StoredImage(self._repository, digest).downloaded(cache_dir()) as archive:
            return await asyncio.to_thread(self._cache.adopt, digest, archive)
