"""Gets the files that a step is given: from the context, an image, a URL, a secret or a cache mount."""

from __future__ import annotations

import hashlib
import io
import posixpath
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import IO
from urllib.parse import unquote, urlsplit

from substrate.client import files
from substrate.client.build import steps
from substrate.client.build.context import Excludes, Selection
from substrate.client.build.images import Images, cache_key
from substrate.client.build.sandbox import Sandboxes, StepSandbox, explain
from substrate.client.transport import Transport
from substrate.guest.build import NAMED, StepError
from substrate.guest.build.sources import PIECE, Member
from substrate.model.image_names import SCRATCH

CACHE_FILE = "/cache.tar"  # A cache mount is kept as an image that holds only this.


class Inputs:
    """What comes out of one sandbox for another waits in a temporary file, so one runs at a time."""

    def __init__(
        self, transport: Transport, sandboxes: Sandboxes, images: Images, secrets: Mapping[str, bytes]
    ) -> None:
        self.selections: dict[steps.Files, Selection] = {}
        self.origins: dict[int | str, str] = {}  # The reference of each finished stage, and of each image.
        self.secrets = secrets
        self._transport, self._sandboxes, self._images = transport, sandboxes, images
        self._downloads: dict[steps.Download, IO[bytes]] = {}
        self._cache_digests: dict[steps.Cache, str] = {}
        self._temporary = ExitStack()

    def end_step(self) -> None:
        self._downloads.clear()
        self._temporary.close()

    async def identity(self, source: steps.Source | steps.Secret | steps.Cache | None) -> str:
        """What the step's result depends on, beside its text. Secrets and caches do not count."""
        match source:
            case steps.Files(origin=None):
                return await self._transport.run_blocking(self.selections[source].digest)
            case steps.Files(origin=int() | str() as origin):
                return self.origins[origin]
            case steps.Download(checksum=""):
                return await self._digest(await self._download(source))
        return ""

    async def members(self, source: steps.Source | steps.Secret | steps.Cache | None) -> Iterator[Member]:
        match source:
            case steps.Files(origin=None):
                return self.selections[source].members()
            case steps.Files(origin=int() | str() as origin):
                async with self._sandboxes.open(self.origins[origin]) as sandbox:
                    packed = await self.capture(
                        sandbox,
                        "pack",
                        patterns=source.patterns,
                        parents=source.parents,
                        links=not source.excludes,
                    )
                return _members(packed, Excludes(source.excludes))
            case steps.Inline():
                return _one_file(source.name, io.BytesIO(source.text.encode()), 0o644)
            case steps.Secret():
                return _one_file("secret", io.BytesIO(self.secrets[source.id]), 0o400)
            case steps.Download():
                name = posixpath.basename(unquote(urlsplit(source.url).path)) or "download"
                return _one_file(name, await self._download(source), 0o600)
            case steps.Cache() if saved := await self._load_cache(source):
                return _members(saved, Excludes(()))
        return iter(())

    async def capture(self, sandbox: StepSandbox, action: str, **keywords: object) -> IO[bytes]:
        """The output of a helper's action, in a file that lasts until the step ends."""
        file = self._new_file()
        await sandbox.helper(action, None, file.write, **keywords)
        return file

    async def save_cache(self, cache: steps.Cache, packed: IO[bytes]) -> None:
        if await self._digest(packed) != self._cache_digests.get(cache):
            async with self._sandboxes.open(await self._empty_image()) as sandbox:
                packed.seek(0)
                await sandbox.actor.write_file(CACHE_FILE, packed)
                await self._images.remember(cache_key("mount", cache.id), await sandbox.commit())

    async def _load_cache(self, cache: steps.Cache) -> IO[bytes] | None:
        if not (image := await self._images.cached(cache_key("mount", cache.id))):
            return None
        packed = self._new_file()
        async with self._sandboxes.open(image) as sandbox:
            async for chunk in files.read(sandbox.link, CACHE_FILE):
                packed.write(chunk)
        self._cache_digests[cache] = await self._digest(packed)
        return packed

    async def _download(self, source: steps.Download) -> IO[bytes]:
        if source not in self._downloads:
            async with self._sandboxes.open(await self._empty_image(), network=True) as sandbox:
                try:
                    content = await self.capture(sandbox, "download", url=source.url)
                except StepError as error:
                    raise StepError(f"{error}{explain(await sandbox.refusals())}") from None
            if source.checksum and (found := await self._digest(content)) != source.checksum:
                raise StepError(f"the download's checksum is sha256:{found}, not sha256:{source.checksum}")
            self._downloads[source] = content
        return self._downloads[source]

    async def _empty_image(self) -> str:
        if SCRATCH not in self.origins:
            self.origins[SCRATCH] = (await self._images.pin(SCRATCH)).reference
        return self.origins[SCRATCH]

    async def _digest(self, file: IO[bytes]) -> str:
        file.seek(0)
        digest = await self._transport.run_blocking(partial(hashlib.file_digest, file, "sha256"))
        return digest.hexdigest()

    def _new_file(self) -> IO[bytes]:
        return self._temporary.enter_context(tempfile.TemporaryFile(prefix="ax-build-"))


def _pieces(file: IO[bytes] | None) -> Iterator[bytes]:
    while file and (piece := file.read(PIECE)):
        yield piece


def _one_file(name: str, content: IO[bytes], mode: int) -> Iterator[Member]:
    member = tarfile.TarInfo(f"{NAMED}/{name}")
    member.size, member.mode, member.mtime = content.seek(0, io.SEEK_END), mode, int(time.time())
    content.seek(0)
    yield member, _pieces(content)


def _members(packed: IO[bytes], excluded: Excludes) -> Iterator[Member]:
    packed.seek(0)
    with tarfile.open(fileobj=packed, mode="r:") as archive:
        for member in archive:
            if not excluded.covers(member.name):
                yield member, _pieces(archive.extractfile(member) if member.isreg() else None)
