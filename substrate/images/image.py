"""An unpacked image, and safe ways to look inside it."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from substrate.images import stack
from substrate.images.manifest import ImageConfig, Manifest
from substrate.images.paths import Parts, resolve


@dataclass(frozen=True)
class Image:
    digest: str  # The SHA-256 of its manifest, or of its archive's content, in hex.
    folder: Path  # Its entry in the cache.
    lowers: tuple[Path, ...]  # The folders that an overlay stacks, topmost first. Nothing may write to them.
    config: ImageConfig = field(hash=False)
    manifest: Manifest | None = field(default=None, hash=False)  # None for format 1.

    @property
    def rootfs(self) -> Path:
        """The tree of an image that has only one folder, as the default image does."""
        (only,) = self.lowers
        return only

    @property
    def env(self) -> dict[str, str]:
        return self.config.env

    @property
    def user(self) -> str:
        return self.config.user

    @property
    def cwd(self) -> str:
        return self.config.cwd

    @property
    def command(self) -> tuple[str, ...]:
        return (*self.config.entrypoint, *self.config.cmd)

    @property
    def atespace(self) -> str:
        return self.manifest.atespace if self.manifest else ""


@lru_cache(256)  # Every wake asks, and an image never changes.
def image_folders(image: Image, path: str) -> tuple[Path, ...]:
    """The host directories that stack up to the absolute `path`, topmost first. Empty if it is no folder."""
    found = _lookup(image, path)
    return tuple(found) if found and found[0].is_dir() else ()


def host_path(image: Image, path: str) -> Path | None:
    """Where on the host the image's absolute `path` is, with every link followed inside the image."""
    return next(iter(_lookup(image, path)), None)


def has_file(image: Image, path: str) -> bool:
    return (found := host_path(image, path)) is not None and found.is_file()


def _lookup(image: Image, path: str) -> list[Path]:
    def read_link(parts: Parts) -> str | None:
        found = stack.lookup(image.lowers, parts)
        return os.readlink(found[0]) if found and found[0].is_symlink() else None

    return stack.lookup(image.lowers, resolve(path, read_link))
