"""The methods for images: resolving references, and the names and cached build steps of an atespace."""

from __future__ import annotations

import asyncio
import posixpath
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from substrate.control.actors.quotas import Quotas
from substrate.control.api.methods.base import Context, Methods
from substrate.errors import InvalidArgument
from substrate.images import Image
from substrate.images.manifest import ImageConfig, Manifest
from substrate.model import image_names, specs
from substrate.proto import control_pb2 as pb
from substrate.storage.image_catalog import ImageCatalog, NamedImage, check_key

MAX_CONFIG_BYTES = 512 << 10


@dataclass
class ImageMethods(Methods):
    catalog: ImageCatalog
    quotas: Quotas

    async def ResolveImage(self, request: pb.ImageRequest, context: Context) -> pb.Image:
        is_own = image_names.is_internal(request.reference)
        atespace = self.allowed_atespace(context, request.atespace) if is_own else ""
        self.guard.caller_of(context).require_image(request.reference)
        return show_image(
            await self.catalog.images.get(await self.catalog.resolve(atespace, request.reference))
        )

    async def PutImage(self, request: pb.PutImageRequest, context: Context) -> pb.Image:
        atespace = self.allowed_atespace(context, request.atespace)
        name = request.name and image_names.parse_new_name(request.name)
        key = request.cache_key and check_key(request.cache_key)
        config = _checked(request.config) if request.HasField("config") else None
        parent = None
        if request.base != image_names.SCRATCH:
            self.guard.caller_of(context).require_image(request.base)
            parent = await self.catalog.resolve(atespace, request.base)
        image = await self.catalog.derive(atespace, parent, config=config)
        if key:
            await self.catalog.keep_step(atespace, key, image)
        if name:
            return await self._show_named(atespace, name, await self.catalog.name(atespace, name, image))
        return show_image(image)

    async def GetCachedImage(self, request: pb.ImageRequest, context: Context) -> pb.Image:
        atespace = self.allowed_atespace(context, request.atespace)
        return show_image(await self.catalog.find_step(atespace, request.reference))

    async def HoldBuildSteps(self, request: pb.ImageRequest, context: Context) -> AsyncIterator[pb.Empty]:
        with self.catalog.building(self.allowed_atespace(context, request.atespace)):
            yield pb.Empty()
            await asyncio.Event().wait()

    async def GetImage(self, request: pb.Ref, context: Context) -> pb.Image:
        atespace, name = (
            self.allowed_atespace(context, request.atespace),
            image_names.parse_name(request.name),
        )
        return await self._show_named(atespace, name, await self.catalog.names.get(atespace, name))

    async def ListImages(self, request: pb.ListRequest, context: Context) -> pb.ImageList:
        rows = await self.catalog.names.list(self.allowed_scope(context, request.atespace))
        shown, wanted = [await self._show_named(*row) for row in rows], dict(request.labels).items()
        return pb.ImageList(images=[each for each in shown if wanted <= dict(each.config.labels).items()])

    async def DeleteImage(self, request: pb.Ref, context: Context) -> pb.Empty:
        atespace = self.allowed_atespace(context, request.atespace)
        await self.catalog.names.remove(atespace, image_names.parse_new_name(request.name))
        await self.quotas.recount(atespace)
        return pb.Empty()

    async def _show_named(self, atespace: str, name: str, named: NamedImage) -> pb.Image:
        manifest = await self.catalog.images.manifest(named.digest)
        assert manifest  # Only `derive` makes images that can be named.
        shown = _show(named.digest, manifest)
        shown.name, shown.created_at = name, named.created_at
        return shown


def show_image(image: Image) -> pb.Image:
    return _show(image.digest, image.manifest or Manifest(image.config))


def _show(digest: str, manifest: Manifest) -> pb.Image:
    return pb.Image(
        digest=digest,
        user=manifest.config.user,
        reference=image_names.by_digest(digest) if manifest.atespace else "",
        config=pb.ImageConfig(**msgspec.structs.asdict(manifest.config)),
        atespace=manifest.atespace,
        size=sum(layer.size for layer in manifest.layers),
        layers=len(manifest.layers),
    )


def _checked(sent: pb.ImageConfig) -> ImageConfig:
    if sent.ByteSize() > MAX_CONFIG_BYTES:
        raise InvalidArgument(f"an image's settings are over the limit of {MAX_CONFIG_BYTES >> 10} KiB")
    cwd = posixpath.join("/", sent.cwd)
    specs.check_process([*sent.entrypoint, *sent.cmd], dict(sent.env), cwd)
    return ImageConfig(
        env=dict(sent.env),
        user=sent.user,
        cwd=cwd,
        entrypoint=tuple(sent.entrypoint),
        cmd=tuple(sent.cmd),
        shell=tuple(sent.shell),
        labels=dict(sent.labels),
        on_build=tuple(sent.on_build),
    )
