"""The images on this machine. Each is a folder named by its digest, either absent or complete."""

import hashlib
import re
import shutil
import stat
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import zstandard

from substrate.errors import ImageError, InvalidArgument
from substrate.images import archive as archives
from substrate.images import default, oci, saved
from substrate.images.archive import Config
from substrate.images.image import Image
from substrate.images.limits import Limits
from substrate.images.registry import STALL_SECONDS, Reference, Registry, RegistryUnavailable, parse_reference
from substrate.images.tree import Tree
from substrate.provision.cache import Report, announce, build_once, cache_dir, staging

ARCHIVE = "image.tar.zst"
RECHECK_SECONDS = 10.0  # For a registry to say what a tag names, when we have an image to fall back on.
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


class ImageCache:
    def __init__(self, directory: Path | None = None, limits: Limits | None = None) -> None:
        self.directory = (directory or cache_dir() / "images").absolute()
        self._limits = limits or Limits()

    def default(self, report: Report | None = None) -> Image:
        """The default image, built on first use."""

        def build(scratch: Path) -> tuple[Tree, Config]:
            announce(report, "Building the default image from conda-forge")
            return default.build(scratch), default.CONFIG

        with _failing_as("cannot build the default image"):
            return self._made_once(f"default {default.RECIPE}", build)

    def find(self, digest: str) -> Image | None:
        folder = self._folder(digest)
        if not folder.exists():
            return None
        with suppress(ImageError), _failing_as():
            if (image := _load(folder)).archive.is_file() and any(image.rootfs.iterdir()):
                return image
        with staging(folder) as scratch, suppress(FileNotFoundError):
            folder.rename(scratch / "damaged")  # So that it is fetched again.
        return None

    def adopt(self, digest: str, archive: Path, report: Report | None = None) -> Image:
        """Unpack an archive that another node made. `archive` is copied, and stays the caller's."""

        def unpack(draft: Path) -> None:
            announce(report, f"Unpacking image {digest[:12]}")
            with _failing_as(f"cannot unpack image {digest}"):
                shutil.copyfile(archive, draft / ARCHIVE)
                if archives.digest_of(draft / ARCHIVE, self._limits) != digest:
                    raise ImageError("its archive is damaged, or is that of another image")
                self._unpack(draft)

        return _load(build_once(self._folder(digest), unpack))

    def pull(self, reference: str, report: Report | None = None) -> Image:
        """The image that a registry reference, or `docker-archive:PATH[:NAME]`, names now."""
        reference = reference.strip()
        with _failing_as(f"cannot pull {reference[:300]!r}"):
            if saved.is_archive(reference):
                return self._from_archive(reference.partition(":")[2], report)
            parsed = parse_reference(reference)
            if parsed.digest:
                return self._from_digest(parsed, parsed.digest, report)
            return self._from_tag(parsed, report)

    def _from_archive(self, location: str, report: Report | None) -> Image:
        with saved.open_saved(location) as image:

            def flatten(scratch: Path) -> tuple[Tree, Config]:
                announce(report, f"Unpacking {location}")
                return image.flatten(scratch, self._limits)

            return self._converted_once(image.id, flatten)

    def _from_tag(self, reference: Reference, report: Report | None) -> Image:
        """The image that a tag names. While the registry is unavailable, the one that it named last."""
        name = f"{reference.repository}:{reference.tag}"
        pointer = self._pointer(f"{oci.platform_name()} {name}")
        last = self._follow(pointer)
        try:
            manifest = Registry(reference, report).resolve_tag(RECHECK_SECONDS if last else STALL_SECONDS)
        except RegistryUnavailable as error:
            if not last:
                raise
            announce(report, f"Using the cached {name}: {error}")
            return last
        except ImageError:
            pointer.unlink(missing_ok=True)  # Or the next outage would undo the refusal.
            raise
        if (image := self._from_digest(reference, manifest, report)) != last:
            with staging(pointer) as scratch:
                _write_pointer(pointer, image.digest, scratch)
        return image

    def _from_digest(self, reference: Reference, manifest: str, report: Report | None) -> Image:
        def download(scratch: Path) -> tuple[Tree, Config]:
            announce(report, f"Pulling {reference.repository}@{manifest[:19]}")
            Registry(reference, report).download(manifest, scratch / "layout", self._limits)
            layout = oci.Layout(lambda name: (scratch / "layout" / name).open("rb"))
            return layout.flatten(layout.entries()[0].digest, scratch, self._limits)

        # With the repository in the key, knowing a private image's digest is not enough to get it.
        return self._converted_once(f"{reference.repository}@{manifest}", download)

    def _converted_once(self, manifest: str, make: Callable[[Path], tuple[Tree, Config]]) -> Image:
        """Convert an image once. A copy by 0.1.0 lacks ENTRYPOINT and CMD, so it is only a fallback."""
        source = f"{oci.platform_name()} {manifest}"
        try:
            return self._made_once(f"{source} with command", make)
        except ImageError:
            if image := self._follow(self._pointer(source)):
                return image
            raise

    def _made_once(self, source: str, make: Callable[[Path], tuple[Tree, Config]]) -> Image:
        """The image that `source` names for ever. If we lack it, `make` runs in a scratch folder."""
        pointer = self._pointer(source)
        if image := self._follow(pointer):
            return image
        with staging(pointer) as scratch:
            if image := self._follow(pointer):
                return image
            with _failing_as():
                digest = archives.write(*make(scratch), scratch / ARCHIVE)

            def unpack(draft: Path) -> None:
                (scratch / ARCHIVE).rename(draft / ARCHIVE)
                with _failing_as():
                    self._unpack(draft)

            folder = build_once(self._folder(digest), unpack)
            _write_pointer(pointer, digest, scratch)
            return _load(folder)

    def _unpack(self, draft: Path) -> None:
        # An image may be private, and its world-writable folders must not let other users change it.
        draft.chmod(stat.S_IRWXU)
        archives.unpack(draft / ARCHIVE, draft, self._limits)
        archives.read_config(draft)

    def _pointer(self, source: str) -> Path:
        """The file that holds the digest of the image that was made from `source`."""
        return self.directory / "sources" / hashlib.sha256(source.encode()).hexdigest()

    def _follow(self, pointer: Path) -> Image | None:
        digest = pointer.read_text() if pointer.exists() else ""
        return self.find(digest) if digest else None

    def _folder(self, digest: str) -> Path:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise InvalidArgument(f"an image's digest is 64 hex digits, not {digest[:80]!r}")
        return self.directory / digest


def _write_pointer(pointer: Path, digest: str, scratch: Path) -> None:
    (scratch / "pointer").write_text(digest)
    (scratch / "pointer").replace(pointer)


def _load(folder: Path) -> Image:
    config = archives.read_config(folder)
    command = None if config.command is msgspec.UNSET else tuple(config.command)
    return Image(
        folder.name, folder / archives.ROOTFS, folder / ARCHIVE, config.env, config.user, config.cwd, command
    )


@contextmanager
def _failing_as(context: str = "") -> Iterator[None]:
    """Turn whatever damaged input raises into an ImageError."""
    try:
        yield
    except InvalidArgument:
        raise
    except (ImageError, *_DAMAGE) as error:
        raise ImageError(f"{context}: {error}" if context else str(error)) from error
