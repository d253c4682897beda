"""Mounts in the worker's own mount namespace, where they end with the worker."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from substrate.system import syscalls


def unmount(target: Path) -> None:
    syscalls.unmount(bytes(target))


def mount_shared_tmpfs(target: Path) -> None:
    """Mount a tmpfs whose later submounts also appear in the sandboxes that were given those paths."""
    syscalls.mount(b"tmpfs", bytes(target), b"tmpfs", 0, b"mode=755")
    syscalls.mount(b"none", bytes(target), b"", syscalls.SHARED)


def bind(source: Path, target: Path) -> None:
    syscalls.mount(bytes(source), bytes(target), b"", syscalls.BIND | syscalls.RECURSIVE)


def mount_overlay(target: Path, lowers: Sequence[Path], upper: Path, work: Path) -> None:
    work.mkdir(exist_ok=True)
    with ExitStack() as stack:
        # Descriptors, because a path may hold the commas and colons that separate the options.
        *below, above, scratch = (f"/proc/self/fd/{_open(path, stack)}" for path in (*lowers, upper, work))
        # `volatile` spares the unmount a sync of the whole disk. Durability comes from snapshots.
        options = (
            f"lowerdir={':'.join(below)},upperdir={above},workdir={scratch},userxattr,index=off,volatile"
        )
        flags = syscalls.NO_DEVICES | syscalls.NO_SETUID  # Such bits count only inside a sandbox.
        syscalls.mount(b"overlay", bytes(target), b"overlay", flags, options.encode())


@contextmanager
def folder_inside(root: Path, relative: PurePosixPath) -> Iterator[Path]:
    """Make and open a folder in a tree that an actor controls, following no link."""
    with ExitStack() as stack:
        folder = _open(root, stack)
        for name in relative.parts:
            with suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=folder)
            folder = _open(name, stack, os.O_NOFOLLOW, folder)
        yield Path(f"/proc/self/fd/{folder}")


def _open(folder: Path | str, stack: ExitStack, flags: int = 0, parent: int | None = None) -> int:
    stack.callback(os.close, descriptor := os.open(folder, os.O_PATH | os.O_DIRECTORY | flags, dir_fd=parent))
    return descriptor
