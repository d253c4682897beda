"""Images are kept in the store, so that any node, at any later time, can restore what ran on them.

Each method that gives an image to be named in a record also holds it until the caller's task ends.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from redis.asyncio import Redis

from snapshot import Repository, SnapshotError, StoredImage
from substrate.images import Image, ImageCache, default, eviction, layers
from substrate.images import manifest as manifests
from substrate.images.cache import failing_as, read_pointer
from substrate.images.manifest import Layer, Manifest
from substrate.images.pulling import pull
from substrate.images.saved import is_archive
from substrate.model.image_names import is_internal
from substrate.storage.image_holds import Holds
from substrate.system.singleflight import SingleFlight

log = logging.getLogger(__name__)
T = TypeVar("T")

TAG_SECONDS = 30  # How long a registry's answer is used before it is asked again.
MARK_SECONDS = 10  # How often an image that is asked for again and again is marked as used.
EVICT_SECONDS = 60
UNSTORED_SECONDS = 3600  # An image that this store lacks may be another cluster's, so it stays a while.


class StoredImages:
    def __init__(self, repository: Repository, redis: Redis, directory: Path | None = None) -> None:
        self.holds = Holds(redis)
        self.uploaded: set[str] = set()  # Names that this process stored, which collection need not wait for.
        self._repository, self._directory = repository, directory
        self._unpacked: dict[str, tuple[float, Image]] = {}  # By digest, with when it was marked as used.
        self._whole: dict[str, tuple[str, ...]] = {}  # Images that the store has, each with all its names.
        self._manifests: dict[str, Manifest | None] = {}
        self._resolved: dict[str, tuple[float, str]] = {}  # Digests by reference, with the time.
        self._pulls: SingleFlight[Image] = SingleFlight()
        self._fetches: SingleFlight[Image] = SingleFlight()

    async def add(self, reference: str) -> Image:
        """Pull and store an image. An empty reference is the default image."""

        def make(cache: ImageCache) -> Image:
            if reference:
                return pull(cache, reference, log.info)
            cache.share(image := cache.default())
            return image

        return await self.add_once(reference, make)

    async def add_once(self, reference: str, make: Callable[[ImageCache], Image]) -> Image:
        """The image that `make` stores. Callers that ask for `reference` at about the same time share it."""
        resolved_at, digest = self._resolved.get(reference, (0.0, ""))
        is_fresh = is_internal(reference) or time.monotonic() - resolved_at < TAG_SECONDS
        if digest and is_fresh and await self.has(digest):
            return await self.get(digest)
        while True:
            image = await self._pulls.join(reference, lambda: self._in_thread(make))
            if await self.has(image.digest):  # Unless it was collected before this task held it.
                break
        if not is_archive(reference):
            self._resolved[reference] = time.monotonic(), image.digest
        return image

    async def put_layer(self, tar: Path) -> Layer:
        """Store an OCI layer: a tar that is plain, or compressed with gzip or zstd."""

        def put(cache: ImageCache) -> Layer:
            with failing_as("cannot store the layer"), cache.scratch() as scratch, tar.open("rb") as content:
                layer = layers.compress(content, scratch / "layer", cache.limits)
                cache.upload(layer.stored_name, scratch / "layer")
                return layer

        return await self._in_thread(put)

    async def put(self, manifest: Manifest) -> Image:
        """Store an image whose layers are stored. It is unpacked first, so that a bad layer is refused."""

        def put(cache: ImageCache) -> Image:
            with failing_as("cannot make the image"):
                return cache.add(manifest, {})

        return await self._in_thread(put)

    async def get(self, digest: str) -> Image:
        """The image, unpacked on this machine."""
        marked_at, image = self._unpacked.get(digest, (0.0, None))
        if image and time.monotonic() - marked_at < MARK_SECONDS and image.lowers[0].is_dir():
            return image
        if not (image and image.lowers[0].is_dir() and eviction.mark_used(image.folder)):
            image = await self._fetches.join(digest, lambda: self._in_thread(lambda cache: cache.get(digest)))
        self._unpacked[digest] = time.monotonic(), image
        return image

    async def has(self, digest: str) -> bool:
        """Whether the store has all of the image."""
        if names := self._whole.get(digest):
            self.holds.add(names)
            return True
        if not await self.hold(digest):
            return False
        parts = await self.parts(digest)
        if not all(await asyncio.gather(*(self.hold(part, asyncio.current_task()) for part in parts))):
            return False
        self._whole[digest] = (digest, *parts)
        return True

    async def hold(self, name: str, task: asyncio.Task[Any] | None = None) -> bool:
        """Hold one name in the store until the task ends, and say whether it is there."""
        self.holds.add([name], task)
        await self.holds.wait_for_deletion(self.file(name).key)
        return await self.file(name).exists()

    async def manifest(self, digest: str) -> Manifest | None:
        """The manifest of a stored image, or None for one of format 1."""
        if digest in self._unpacked:
            return self._unpacked[digest][1].manifest
        if digest in self._manifests:
            return self._manifests[digest]
        content = await self.file(digest).read_if_small()
        manifest = manifests.decode(content) if content and manifests.is_manifest(content) else None
        self._manifests[digest] = manifest
        return manifest

    async def parts(self, digest: str) -> tuple[str, ...]:
        return manifest.parts if (manifest := await self.manifest(digest)) else ()

    async def check(self, digest: str, read_data: bool, intact: set[str]) -> None:
        """Raises Corrupt if the image is damaged. The names in `intact` are skipped, and more are added."""
        await self.file(digest).check(read_data=read_data)
        for part in set(await self.parts(digest)) - intact:
            await self.file(part).check(read_data=read_data)
            intact.add(part)

    def file(self, name: str) -> StoredImage:
        return StoredImage(self._repository, name)

    def forget_store(self) -> None:
        """Ask the store afresh from now on, since something may have been deleted from it."""
        self._whole.clear()
        self._manifests.clear()

    async def used_here(self, seconds: float) -> set[str]:
        """The digests of the images that this machine has used in the last `seconds`."""
        return await asyncio.to_thread(eviction.used_within, ImageCache(self._directory).directory, seconds)

    async def evict(self, unstored_seconds: float = 0) -> None:
        """Remove unused images from this machine, and those that the store lacks, once idle that long."""

        def is_unwanted(digest: str, idle: float) -> bool:
            return idle >= unstored_seconds and not store.wait_for(self.file(digest).exists())

        store, cache = _BlockingStore(self), ImageCache(self._directory)
        spared = {read_pointer(cache.pointer(default.SOURCE))}
        await asyncio.to_thread(eviction.evict, cache.directory, spared, is_unwanted)
        self._unpacked = {digest: kept for digest, kept in self._unpacked.items() if kept[1].folder.exists()}

    async def keep_evicting(self) -> None:
        while True:
            await asyncio.sleep(EVICT_SECONDS)
            with suppress(OSError, SnapshotError):  # A read-only cache, or a store that is down.
                await self.evict(UNSTORED_SECONDS)

    async def _in_thread(self, work: Callable[[ImageCache], T]) -> T:
        return await asyncio.to_thread(work, ImageCache(self._directory, store=_BlockingStore(self)))


class _BlockingStore:
    """The store, for a thread. Each name that it asks about is held for the task that started the thread."""

    def __init__(self, images: StoredImages) -> None:
        self._images, self._loop, self._task = images, asyncio.get_running_loop(), asyncio.current_task()

    def has(self, name: str) -> bool:
        return self.wait_for(self._images.hold(name, self._task))

    def parts(self, digest: str) -> tuple[str, ...]:
        return self.wait_for(self._images.parts(digest))

    def put(self, name: str, file: Path) -> None:
        self._images.uploaded.add(name)
        self.wait_for(self._images.file(name).put(file))

    def get(self, name: str, file: Path) -> None:
        self.wait_for(self._images.file(name).download(file))

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
