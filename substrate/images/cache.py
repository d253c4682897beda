"""The images on this machine. Each has a folder named by its digest, which is either absent or complete.

That folder holds an archive of format 1 and its tree, or else a manifest, whose layers lie in folders that
images share. A layer's tar is not kept here: it is in the cluster's store.
"""

import hashlib
import re
import shutil
import stat
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import msgspec
import zstandard

from substrate.errors import ImageError, InvalidArgument
from substrate.images import archive as archives
from substrate.images import default, eviction, layers, owned_unpacking
from substrate.images import manifest as manifests
from substrate.images.eviction import LAYERS, MANIFEST
from substrate.images.image import Image
from substrate.images.limits import Limits
from substrate.images.manifest import ImageConfig, Layer, LayerFolder, Manifest
from substrate.provision.cache import Report, announce, build_once, cache_dir, staging

ARCHIVE = "image.tar.zst"
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    RecursionError,
    tarfile.TarError,
    zlib.error,
    zstandard.ZstdError,
    msgspec.MsgspecError,
)


class Store(Protocol):
    """Where a cluster keeps its images and layers, as files by name. Calls block."""

    def has(self, name: str) -> bool: ...

    def parts(self, digest: str) -> tuple[str, ...]:
        """The other names that a stored image needs."""

    def put(self, name: str, file: Path) -> None: ...

    def get(self, name: str, file: Path) -> None: ...


class ImageCache:
    """With no `store`, images stay on this machine."""

    def __init__(
        self, directory: Path | None = None, limits: Limits | None = None, store: Store | None = None
    ) -> None:
        self.directory = (directory or cache_dir() / "images").absolute()
        self.limits, self.store = limits or Limits(), store

    def default(self, report: Report | None = None) -> Image:
        """The default image, built on first use."""
        pointer = self.pointer(default.SOURCE)
        if image := self.follow(pointer):
            return image
        with failing_as("cannot build the default image"), staging(pointer) as scratch:
            if image := self.follow(pointer):
                return image
            announce(report, "Building the default image from conda-forge")
            digest = archives.write(default.build(scratch), default.CONFIG, scratch / ARCHIVE)
            image = self.adopt(digest, scratch / ARCHIVE)
            write_pointer(pointer, digest, scratch)
            return image

    def find(self, digest: str) -> Image | None:
        """The image, if this machine has it."""
        folder = self._folder(digest)
        if not eviction.mark_used(folder):
            return None
        with suppress(ImageError), failing_as():
            if self._is_whole(image := self._load(folder)):
                return image
        _drop(folder)  # So that it is fetched again.
        return None

    def get(self, digest: str) -> Image:
        """The image, from the store if this machine lacks it."""
        if image := self.find(digest):
            return image
        with failing_as(f"cannot unpack image {digest}"), self.scratch() as scratch:
            self._download(digest, file := scratch / "image")
            with file.open("rb") as content:
                if not manifests.is_manifest(content.read(1)):
                    return self.adopt(digest, file)
            manifest = manifests.decode(document := file.read_bytes())
            if hashlib.sha256(document).hexdigest() != digest:
                raise ImageError("its manifest is damaged, or is that of another image")
            return self._stack(manifest, {})

    def adopt(self, digest: str, archive: Path, report: Report | None = None) -> Image:
        """Unpack an archive of format 1. `archive` is copied, and stays the caller's."""

        def unpack(draft: Path) -> None:
            announce(report, f"Unpacking image {digest[:12]}")
            with failing_as(f"cannot unpack image {digest}"):
                _make_private(draft)
                shutil.copyfile(archive, draft / ARCHIVE)
                if archives.digest_of(draft / ARCHIVE, self.limits) != digest:
                    raise ImageError("its archive is damaged, or is that of another image")
                archives.unpack(draft / ARCHIVE, draft, self.limits)
                archives.read_config(draft)

        eviction.mark_used(folder := build_once(self._folder(digest), unpack))
        return self._load(folder)

    def add(self, manifest: Manifest, new_layers: Mapping[Layer, Path]) -> Image:
        """Unpack and store an image. `new_layers` has the archive of each layer that the store may lack."""
        manifests.check(manifest)
        with failing_as():
            image = self.find(manifest.digest) or self._stack(manifest, new_layers)
        for layer, archive in new_layers.items():
            self.upload(layer.stored_name, archive)
        if not self.share(image):
            raise ImageError("the store lacks one of its layers")
        return image

    def share(self, image: Image) -> bool:
        """See that the store has the image. False if it lacks a layer, which this machine cannot supply."""
        if image.manifest:
            if not all(self.is_stored(layer) for layer in image.manifest.layers):
                return False
            if image.manifest.base:
                self.share(self.get(image.manifest.base))
        self.upload(image.digest, image.folder / (MANIFEST if image.manifest else ARCHIVE))
        return True

    def is_in_store(self, digest: str) -> bool:
        """Whether the store has all of an image that this machine may lack."""
        return bool(
            self.store and self.store.has(digest) and all(map(self.store.has, self.store.parts(digest)))
        )

    def is_stored(self, layer: Layer) -> bool:
        return self.store is None or self.store.has(layer.stored_name)

    def upload(self, name: str, file: Path) -> None:
        if self.store and not self.store.has(name):
            self.store.put(name, file)

    def pointer(self, source: str) -> Path:
        """The file that says what was made from `source`: for an image, its digest."""
        return self.directory / "sources" / hashlib.sha256(source.encode()).hexdigest()

    def follow(self, pointer: Path) -> Image | None:
        return self.find(digest) if (digest := read_pointer(pointer)) else None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self.directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".scratch", dir=self.directory) as folder:
            yield Path(folder)

    def _stack(self, manifest: Manifest, at_hand: Mapping[Layer, Path]) -> Image:
        def write_manifest(draft: Path) -> None:
            _make_private(draft)
            (draft / MANIFEST).write_bytes(manifest.encode())

        with eviction.unpacking(self.directory):
            lowers = list(self.get(manifest.base).lowers) if manifest.base else []
            for each in manifest.folders():
                lowers.insert(0, self._unpacked(each, lowers, at_hand) / layers.FILES)
            eviction.mark_used(folder := build_once(self._folder(manifest.digest), write_manifest))
        return self._load(folder)

    def _unpacked(self, wanted: LayerFolder, lowers: list[Path], at_hand: Mapping[Layer, Path]) -> Path:
        def unpack(draft: Path) -> None:
            _make_private(draft)
            files = {layer: at_hand.get(layer, draft / layer.digest) for layer in wanted.layers}
            fetched = files.keys() - at_hand.keys()
            with failing_as():
                for layer in fetched:
                    self._download(layer.stored_name, files[layer])
                owned_unpacking.unpack([files[layer] for layer in wanted.layers], lowers, draft, self.limits)
            for layer in fetched:
                files[layer].unlink()

        folder = self.directory / LAYERS / wanted.id
        if folder.exists() and not layers.is_whole(folder):
            _drop(folder)
        return build_once(folder, unpack)

    def _download(self, name: str, file: Path) -> None:
        if not self.store:
            raise ImageError(f"this machine lacks {name}")
        self.store.get(name, file)

    def _load(self, folder: Path) -> Image:
        if not (folder / MANIFEST).exists():
            old = archives.read_config(folder)
            config = ImageConfig(old.env, old.user, old.cwd, cmd=tuple(old.command or ()))
            return Image(folder.name, folder, (folder / archives.ROOTFS,), config)
        manifest = manifests.decode((folder / MANIFEST).read_bytes())
        lowers = [self.directory / LAYERS / each.id / layers.FILES for each in reversed(manifest.folders())]
        lowers += [self._folder(manifest.base) / archives.ROOTFS] if manifest.base else []
        return Image(folder.name, folder, tuple(lowers), manifest.config, manifest)

    def _is_whole(self, image: Image) -> bool:
        if not (manifest := image.manifest):
            return (image.folder / ARCHIVE).is_file() and any(image.rootfs.iterdir())
        has_base = not manifest.base or self.find(manifest.base) is not None
        return has_base and all(
            layers.is_whole(self.directory / LAYERS / each.id) for each in manifest.folders()
        )

    def _folder(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise InvalidArgument(f"an image's digest is 64 hex digits, not {digest[:80]!r}")
        return self.directory / digest


def read_pointer(pointer: Path) -> str:
    return pointer.read_text() if pointer.exists() else ""


def write_pointer(pointer: Path, content: str, scratch: Path) -> None:
    (scratch / "pointer").write_text(content)
    (scratch / "pointer").replace(pointer)


def _make_private(folder: Path) -> None:
    """An image may be private, and its world-writable folders must not let other users change it."""
    folder.chmod(stat.S_IRWXU)


def _drop(folder: Path) -> None:
    with staging(folder) as scratch, suppress(FileNotFoundError):
        folder.rename(scratch / "damaged")


@contextmanager
def failing_as(context: str = "") -> Iterator[None]:
    """Turn whatever damaged input raises into an ImageError."""
    try:
        yield
    except InvalidArgument:
        raise
    except (ImageError, *_DAMAGE) as error:
        raise ImageError(f"{context}: {error}" if context else str(error)) from error
