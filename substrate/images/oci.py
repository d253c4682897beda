"""Reads an OCI image layout: its indexes, its configuration and its blobs."""

import hashlib
import platform
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from io import BufferedReader
from typing import IO, cast

import msgspec

from substrate.errors import ImageError
from substrate.images.manifest import DEFAULT_PATH, ImageConfig, check_height

MAX_DOCUMENT_BYTES = 4 << 20
MAX_INDEX_DEPTH = 4
TAG = "org.opencontainers.image.ref.name"


@dataclass(frozen=True)
class Blob:
    """A layer as its source has it. `content` is checked against the digest as it is opened."""

    digest: str
    content: AbstractContextManager[IO[bytes]]


@dataclass(frozen=True)
class Contents:
    config: ImageConfig
    blobs: list[Blob]


class _Platform(msgspec.Struct):
    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(msgspec.Struct):
    digest: str
    size: int = 0
    platform: _Platform | None = None
    annotations: dict[str, str] | None = None
    urls: list[str] | None = None
    media_type: str = msgspec.field(name="mediaType", default="")

    @property
    def is_foreign(self) -> bool:
        """Whether it lies outside the registry, which then does not check that it has the blob."""
        return bool(self.urls) or "foreign" in self.media_type or "nondistributable" in self.media_type


class Manifest(msgspec.Struct):
    """An image's manifest, or an index of `manifests`."""

    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class _Process(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    entrypoint: tuple[str, ...] | None = None
    cmd: tuple[str, ...] | None = None
    shell: tuple[str, ...] | None = None
    labels: dict[str, str] | None = None
    on_build: tuple[str, ...] | None = None


class _ImageConfig(_Platform):
    config: _Process | None = None


def platform_name() -> str:
    return "linux/" + {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


def descend(digest: str, read: Callable[[str], bytes]) -> tuple[str, Manifest]:
    """Follow indexes from `digest` down to the manifest for this machine, and give its digest too."""
    for _ in range(MAX_INDEX_DEPTH):
        manifest = msgspec.json.decode(read(checked_digest(digest)), type=Manifest)
        if manifest.manifests is None:
            return digest, manifest
        digest = for_this_machine(manifest.manifests)[0].digest
    raise ImageError("its indexes nest too deeply")


def for_this_machine(entries: list[Descriptor]) -> list[Descriptor]:
    if fitting := [each for each in entries if not each.platform or str(each.platform) == platform_name()]:
        return fitting
    offered = sorted({str(entry.platform) for entry in entries})
    raise ImageError(f"it has no build for {platform_name()}, only {offered}")


def checked_digest(digest: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}", digest):
        raise ImageError(f"{digest[:80]!r} is not a digest")
    return digest


class Layout:
    def __init__(self, open_file: Callable[[str], IO[bytes]]) -> None:
        self._open = open_file

    def entries(self) -> list[Descriptor]:
        with self._open("index.json") as file:
            return msgspec.json.decode(read_document(file), type=Manifest).manifests or []

    def contents(self, digest: str) -> Contents:
        _, manifest = descend(digest, self._read)
        if manifest.config is None:
            raise ImageError("its manifest names no configuration")
        blobs = [Blob(layer.digest, self._blob(layer.digest)) for layer in manifest.layers or []]
        return contents(self._read(manifest.config.digest), blobs)

    def _read(self, digest: str) -> bytes:
        with self._blob(digest) as blob:
            return read_document(blob)

    @contextmanager
    def _blob(self, digest: str) -> Iterator[IO[bytes]]:
        algorithm, _, expected = checked_digest(digest).partition(":")
        with self._open(f"blobs/{algorithm}/{expected}") as blob:
            if hashlib.file_digest(cast(BufferedReader, blob), algorithm).hexdigest() != expected:
                raise ImageError(f"its blob {digest} is damaged")
            blob.seek(0)
            yield blob


def read_document(file: IO[bytes]) -> bytes:
    content = file.read(MAX_DOCUMENT_BYTES + 1)
    if len(content) > MAX_DOCUMENT_BYTES:
        raise ImageError(f"a JSON document in it is over {MAX_DOCUMENT_BYTES >> 20} MiB")
    return content


def contents(config_document: bytes, blobs: list[Blob]) -> Contents:
    image = msgspec.json.decode(config_document, type=_ImageConfig)
    if str(image) != platform_name():
        raise ImageError(f"it is built for {str(image)!r}, and this machine runs {platform_name()}")
    check_height(len(blobs))
    process = image.config or _Process()
    env = {name: value for name, _, value in (item.partition("=") for item in process.env or []) if name}
    config = ImageConfig(
        env={"PATH": DEFAULT_PATH} | env,
        user=process.user or "",
        cwd=posixpath.join("/", process.working_dir or ""),
        entrypoint=() if process.entrypoint == ("",) else process.entrypoint or (),  # As Docker clears one.
        cmd=process.cmd or (),
        shell=process.shell or (),
        labels=process.labels or {},
        on_build=process.on_build or (),
    )
    return Contents(config, blobs)
