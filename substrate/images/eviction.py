"""Removes unused images from this machine's cache, which several processes and clusters may share.

Three things keep an image: a lock while a sandbox has it mounted, a recent time on its USED file, and a lock
on the whole cache while anything is unpacked. A layer's folder goes with the last image that has it.
"""

import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from substrate.errors import ImageError
from substrate.images import manifest as manifests
from substrate.provision.cache import remove_tree

MANIFEST = "manifest.json"
LAYERS = "layers"
USED = "used"
MIN_IDLE_SECONDS = 60  # Whoever was given an image may read it for this long, with no lock.
MAX_IDLE_SECONDS = 7 * 86400
UPGRADE_SECONDS = 86400  # Workers of release 0.1.0 take no locks, and may run for this long beside us.
RESERVE_BYTES = 2 << 30
_DIGEST = "[0-9a-f]" * 64


@contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def unpacking(cache: Path) -> Iterator[None]:
    """Keep every layer, since the image that will name it is not in the cache yet."""
    cache.mkdir(parents=True, exist_ok=True)
    with _locked(cache, fcntl.LOCK_SH):
        yield


def mark_used(folder: Path) -> bool:
    """Keep the image in `folder` for MIN_IDLE_SECONDS. False if it has been evicted."""
    try:
        with _locked(folder, fcntl.LOCK_SH):
            os.close(os.open(folder / USED, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    except FileNotFoundError:
        return False
    except OSError:  # A cache that is read-only or full.
        return folder.exists()
    return True


def keep(folder: Path) -> Callable[[], None]:
    """Keep the image in `folder` until the returned function is called, or this process ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)

    def release() -> None:
        with suppress(OSError):
            os.utime(USED, dir_fd=descriptor)
        os.close(descriptor)

    return release


def evict(cache: Path, kept: Collection[str], is_unwanted: Callable[[str, float], bool]) -> None:
    """Remove images that are long unused or unwanted, and more while the disk is short.

    `is_unwanted` is given a digest, and the seconds since that image was used.
    """
    idle = {folder: _idle_seconds(folder) for folder in cache.glob(_DIGEST) if folder.name not in kept}
    for folder in sorted(idle, key=idle.__getitem__, reverse=True):
        if idle[folder] < MIN_IDLE_SECONDS:
            break
        is_short = shutil.disk_usage(cache).free < RESERVE_BYTES
        if is_short or idle[folder] > MAX_IDLE_SECONDS or is_unwanted(folder.name, idle[folder]):
            _discard_image(folder)
            if is_short:
                _remove_leftovers(cache)
    _remove_leftovers(cache)


def used_within(cache: Path, seconds: float) -> set[str]:
    return {folder.name for folder in cache.glob(_DIGEST) if seconds and _idle_seconds(folder) < seconds}


def count(cache: Path) -> tuple[int, int]:
    """How many images and layers it holds."""
    return len(list(cache.glob(_DIGEST))), len(list(cache.glob(f"{LAYERS}/{_DIGEST}")))


def _idle_seconds(folder: Path) -> float:
    try:
        return time.time() - (folder / USED).stat().st_mtime
    except FileNotFoundError:
        with suppress(FileNotFoundError):
            (folder / USED).touch()
            if not (folder / MANIFEST).exists():
                os.utime(folder / USED, (time.time() + UPGRADE_SECONDS,) * 2)
        return 0


def _discard_image(folder: Path) -> None:
    with suppress(BlockingIOError, FileNotFoundError), ExitStack() as locks:
        for each in (folder.parent, folder):
            locks.enter_context(_locked(each, fcntl.LOCK_EX | fcntl.LOCK_NB))
        is_base = not (folder / MANIFEST).exists() and folder.name in _needed(folder.parent)
        if _idle_seconds(folder) >= MIN_IDLE_SECONDS and not is_base:
            _discard(folder, folder.parent)


def _needed(cache: Path) -> set[str]:
    """The layers' folders and the base images that the cached images are stacked from."""
    needed = set()
    for path in cache.glob(f"{_DIGEST}/{MANIFEST}"):
        with suppress(ValueError):  # Damaged, so it will be fetched again.
            manifest = manifests.decode(path.read_bytes())
            needed |= {manifest.base, *(each.id for each in manifest.folders())}
    return needed


def _discard(folder: Path, cache: Path) -> None:
    """Take a folder out of use at once. Deleting its files takes long, and is done with no lock held."""
    folder.rename(cache / f".{secrets.token_hex(8)}.evicted")


def _remove_leftovers(cache: Path) -> None:
    # An ImageError is a manifest of a later release, which may need any layer.
    with (
        suppress(BlockingIOError, FileNotFoundError, ImageError),
        _locked(cache, fcntl.LOCK_EX | fcntl.LOCK_NB),
    ):
        needed = _needed(cache)
        for folder in cache.glob(f"{LAYERS}/{_DIGEST}"):
            if folder.name not in needed:
                _discard(folder, cache)
    for folder in cache.glob(".*.scratch"):  # Of a process that was killed.
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > MAX_IDLE_SECONDS:
                _discard(folder, cache)
    for folder in cache.glob(".*.evicted"):
        # A process with fewer user ids than the one that unpacked it leaves it for another.
        with (
            suppress(BlockingIOError, FileNotFoundError, PermissionError),
            _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB),
        ):
            remove_tree(folder)
