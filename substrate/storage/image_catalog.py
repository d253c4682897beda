"""Each atespace's own images: those that have names, and the unnamed ones that builds keep as their steps."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, suppress

import msgspec
from redis.asyncio import Redis

from snapshot import Corrupt
from substrate.errors import ImageError, InvalidArgument, NotFound
from substrate.images import Image, ImageCache, built_in
from substrate.images.manifest import DEFAULT_PATH, ImageConfig, Layer, Manifest
from substrate.model import image_names
from substrate.storage.images import StoredImages
from substrate.storage.table import Table
from substrate.system.tally import Tally

log = logging.getLogger(__name__)

_BUILT_IN: dict[str, Callable[[ImageCache], Image]] = {
    image_names.BASE: built_in.base,
    image_names.DEV: lambda cache: built_in.dev(cache, log.info),
    image_names.BASE_AS_USER: lambda cache: built_in.base(cache, "user"),
    image_names.DEV_AS_USER: lambda cache: built_in.dev(cache, log.info, "user"),
}
STEP_SECONDS = 7 * 86400  # How long an unused step is kept.
INHERITED_BUILD_SECONDS = 3600


class NamedImage(msgspec.Struct):
    digest: str
    created_at: float


class Step(msgspec.Struct):
    digest: str
    used_at: float


class ImageCatalog:
    """Whatever image a method returns or accepts is safe from collection until the caller's task ends."""

    def __init__(self, redis: Redis, images: StoredImages, default_image: str) -> None:
        self.images, self.default_image = images, default_image
        self.names = Table(redis, "image", NamedImage)
        self._steps = Table(redis, "build-step", Step)
        self._builds: Tally[str] = Tally()
        self.leading_since = time.time()

    async def resolve(self, atespace: str, reference: str) -> str:
        """The digest of the image that any reference names in an atespace. It is pulled if need be."""
        if not reference:
            return self.default_image
        if not image_names.is_internal(reference):
            return (await self.images.add(reference)).digest
        name, digest = image_names.parse_reference(reference)
        if digest:
            if await self.images.has(digest) and await self._owner(digest) == atespace:
                return digest
        elif name == image_names.DEFAULT:
            return self.default_image
        elif name in _BUILT_IN:
            return (await self.images.add_once(image_names.PREFIX + name, _BUILT_IN[name])).digest
        elif (named := await self.names.find(atespace, name)) and await self.images.has(named.digest):
            return named.digest
        raise ImageError(f'atespace "{atespace}" has no image {reference.strip()}: see `ax get images`')

    async def require(self, atespace: str, digest: str) -> None:
        """Refuse a digest unless the store has that image, and it is not another atespace's."""
        if digest == self.default_image:
            return
        if not await self.images.has(digest) or await self._owner(digest) not in ("", atespace):
            raise ImageError(f"the store has no image {digest}")

    async def derive(
        self,
        atespace: str,
        parent: str | None,
        layers: Sequence[Layer] = (),
        config: ImageConfig | None = None,
    ) -> Image:
        """A new unnamed image: `layers` on the image whose digest is `parent`, with its config by default."""
        below = Manifest(ImageConfig({"PATH": DEFAULT_PATH}))
        if parent:
            await self.require(atespace, parent)
            image = await self.images.get(parent)
            below = image.manifest or Manifest(image.config, base=parent)
        image = await self.images.put(
            Manifest(config or below.config, (*below.layers, *layers), below.base, atespace)
        )
        await self._steps.put(atespace, f"image:{image.digest}", Step(image.digest, time.time()))
        return image

    async def name(self, atespace: str, name: str, image: Image) -> NamedImage:
        """Give the image a `NAME:TAG`, which any other image loses."""
        named = await self.names.find(atespace, name)
        if not named or named.digest != image.digest:
            await self.names.put(atespace, name, named := NamedImage(image.digest, time.time()))
        return named

    async def stored_bytes(self, atespace: str) -> int:
        """The unpacked size of the layers of its named images and cached steps, each counted once."""
        digests = {named.digest for _, _, named in await self.names.list(atespace)}
        digests |= {step.digest for _, _, step in await self._steps.list(atespace)}
        layers: set[Layer] = set()
        for digest in digests:
            with suppress(Corrupt):  # It has gone meanwhile, or `ax check` reports it.
                layers.update(found.layers if (found := await self.images.manifest(digest)) else ())
        return sum(layer.size for layer in layers)

    async def keep_step(self, atespace: str, key: str, image: Image) -> None:
        await self._steps.put(atespace, check_key(key), Step(image.digest, time.time()))

    async def find_step(self, atespace: str, key: str) -> Image:
        step = await self._steps.find(atespace, check_key(key))
        if not step or not await self.images.has(step.digest):
            raise NotFound(f'atespace "{atespace}" has no cached step {key}')
        await self.keep_step(atespace, key, image := await self.images.get(step.digest))
        return image

    def building(self, atespace: str) -> AbstractContextManager[None]:
        """Keep all of the atespace's steps throughout."""
        return self._builds.counting(atespace)

    async def expire_steps(self, grace: float, is_free: Callable[[str], Awaitable[bool]]) -> None:
        """Forget the steps that have been unused for `grace` seconds.

        One whose digest `is_free`, as its layers are kept for other images, lasts for STEP_SECONDS.
        """
        steps, now = await self._steps.list(None), time.time()
        # A build that an earlier leader knew of may go on with us.
        inherited = {
            atespace
            for atespace, _, step in steps
            if now - INHERITED_BUILD_SECONDS < step.used_at < self.leading_since
        }
        for atespace, key, step in steps:
            idle = now - step.used_at
            is_due = idle >= grace and (idle > STEP_SECONDS or not await is_free(step.digest))
            # Read again, as a build may have just used it.
            is_unused = is_due and await self._steps.find(atespace, key) == step
            if is_unused and atespace not in self._builds and atespace not in inherited:
                with suppress(NotFound):
                    await self._steps.remove(atespace, key)

    async def _owner(self, digest: str) -> str:
        return manifest.atespace if (manifest := await self.images.manifest(digest)) else ""


def check_key(key: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", key):
        raise InvalidArgument(f"a step's cache key is 64 hex digits, not {key[:80]!r}")
    return key
