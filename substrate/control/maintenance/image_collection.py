"""Garbage collection of images and layers: deletes from the store all that no record or backup leads to.

`substrate.storage.image_holds` says why that is safe while images are pulled, built and started.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from redis.asyncio import Redis

from snapshot import Repository, StoredImage, StoredObject
from substrate.images.eviction import MAX_IDLE_SECONDS
from substrate.model.error_mapping import as_user_error
from substrate.storage import image_references
from substrate.storage.backups.pins import Backups
from substrate.storage.image_catalog import ImageCatalog
from substrate.storage.runsc_builds import StoredBuilds

log = logging.getLogger(__name__)

PASS_SECONDS = 6 * 3600
# What another process stored this lately may not be in its record yet. It also covers clocks that differ.
UPLOAD_SECONDS = 3600
_BATCH = 1000

Files = dict[str, list[StoredObject]]  # The objects in the store, by the key of their image or layer.


@dataclass
class ImageCollection:
    redis: Redis
    repository: Repository
    catalog: ImageCatalog
    backups: Backups
    term: Callable[[], int]
    refusal: Callable[[], Awaitable[str | None]]  # Why the records cannot be trusted with a deletion.
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self) -> None:
        self.catalog.leading_since = time.time()
        while True:
            await asyncio.sleep(PASS_SECONDS)
            try:
                if not await self.refusal():
                    await self.collect(MAX_IDLE_SECONDS)
            except Exception as error:
                log.warning("collection of images failed: %s", error, exc_info=as_user_error(error) is None)

    async def collect(self, grace: float = 0) -> int:
        """Returns the bytes freed. Images that were stored, or used here, within `grace` seconds stay."""
        async with self._one_at_a_time:
            # From before the listing, which lacks a later image and so would not lead to its layers.
            with self.catalog.images.holds.watching() as held:
                files: Files = defaultdict(list)
                for found in await asyncio.to_thread(
                    lambda: list(self.repository.store.list(StoredImage.FOLDER))
                ):
                    files[StoredImage.key_of(found.key)].append(found)
                await self._expire_steps(files, grace)
                return await self._delete(await self._unused(files, grace), held)

    async def _expire_steps(self, files: Files, grace: float) -> None:
        named = await image_references.named_in(self.redis, image_references.RECORDS)
        kept = await self._parts(named, files) | named | {self.catalog.default_image}

        async def is_free(digest: str) -> bool:
            return await self._parts({digest}, files) <= kept

        await self.catalog.expire_steps(grace, is_free)

    async def _parts(self, digests: set[str], files: Files) -> set[str]:
        """The layers and bases of those that are in the store. It raises if a manifest cannot be read."""
        images, parts = self.catalog.images, set[str]()
        for digest in digests:
            key = images.file(digest).key
            if any(each.key == key for each in files.get(key, ())):
                parts.update(await images.parts(digest))
        return parts

    async def _unused(self, files: Files, grace: float) -> list[StoredObject]:
        images = self.catalog.images
        # The records are read first: no later backup can name an image that they do not, unless it is held.
        names = await image_references.named_now(self.redis)
        backed_up, unlisted_backup = await self.backups.images()
        names |= backed_up | {self.catalog.default_image} | await images.used_here(grace)
        names |= {*await self._parts(names, files), *await StoredBuilds(self.redis, self.repository).names()}
        keys = {images.file(name).key for name in names}
        ours, now = {images.file(name).key for name in images.uploaded}, time.time()

        def is_kept(key: str) -> bool:
            times = [each.modified for each in files[key]]
            wait = grace if key in ours else max(grace, UPLOAD_SECONDS)
            is_recent = wait > 0 and now - max(times) < wait
            return key in keys or is_recent or min(times) < unlisted_backup + UPLOAD_SECONDS

        return [each for key in files if not is_kept(key) for each in files[key]]

    async def _delete(self, unused: list[StoredObject], held: set[str]) -> int:
        images, freed = self.catalog.images, 0
        # Indexes go first, so that whatever seems to be in the store is whole.
        indexes = [each for each in unused if each.key == StoredImage.key_of(each.key)]
        parts = [each for each in unused if each.key != StoredImage.key_of(each.key)]
        for group in (indexes, parts):
            for start in range(0, len(group), _BATCH):
                batch = group[start : start + _BATCH]
                async with images.holds.deleting(
                    self.term(), {StoredImage.key_of(each.key) for each in batch}
                ):
                    images.forget_store()
                    spared = {images.file(name).key for name in held}
                    batch = [each for each in batch if StoredImage.key_of(each.key) not in spared]
                    await asyncio.to_thread(self.repository.store.delete, [each.key for each in batch])
                freed += sum(each.size for each in batch)
        return freed
