"""Mounts in the worker's own mount namespace, where they end with the worker."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

MS_NOSUID, MS_NODEV, MS_BIND, MS_REC, MS_SHARED = 2, 4, 1 << 12, 1 << 14, 1 << 20
MNT_DETACH = 2

_libc = ctypes.CDLL(None, use_errno=True)


def _mount(source: str | Path, target: str | Path, kind: str, flags: int, options: str = "") -> None:
    arguments = os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags)
    if _libc.mount(*arguments, options.encode()):
        code = ctypes.get_errno()
        raise OSError(code, f"cannot mount {kind or source}: {os.strerror(code)}")


def unmount(target: Path) -> None:
    """Along with everything mounted below it."""
    if _libc.umount2(os.fsencode(target), MNT_DETACH):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(target))


def mount_shared_tmpfs(target: Path) -> None:
    """What is later mounted below it also appears in the sandboxes that were given those paths."""
    _mount("tmpfs", target, "tmpfs", 0, "mode=755")
    _mount("none", target, "", MS_SHARED)


def bind(source: Path, target: Path) -> None:
    _mount(source, target, "", MS_BIND | MS_REC)


def mount_overlay(target: Path, lowers: Sequence[Path], upper: Path, work: Path) -> None:
    with ExitStack() as stack:
        # Descriptors, because a path may hold the commas and colons that separate the options.
        *below, above, scratch = (stack.enter_context(_opened(path)) for path in (*lowers, upper, work))
        # `volatile` spares the unmount a sync of the whole disk. Durability comes from snapshots.
        options = (
            f"lowerdir={':'.join(below)},upperdir={above},workdir={scratch},userxattr,index=off,volatile"
        )
        _mount("overlay", target, "overlay", MS_NODEV, options)


@contextmanager
def folder_inside(root: Path, relative: PurePosixPath) -> Iterator[Path]:
    """Make and open a folder in a tree that an actor controls, following no link."""
    descriptor = os.open(root, os.O_PATH | os.O_DIRECTORY)
    try:
        for name in relative.parts:
            with suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=descriptor)
            inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@contextmanager
def _opened(folder: Path) -> Iterator[str]:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
