"""Measures what a running sandbox keeps on the node's disk, and checks it against the limits."""

from __future__ import annotations

import asyncio
import math
import os
import shutil
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from snapshot import Limits
from substrate.model.limits import Limit
from substrate.model.units import format_size
from substrate.worker.node_disk import RESERVE_BYTES

POLL_SECONDS = 0.5
WALK_SHARE = 0.01  # Of a core, for each sandbox, while the disk is not filling.
QUIET_WALK_SECONDS = 10
FILLING_BYTES = 256 << 20
MAX_DEPTH = 2048
BLOCK = 4096
DELETED = "deleted files that are still open"
ROOT = "its root and /tmp"
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass
class DiskUse:
    bytes: int = 0
    files: int = 0
    depth: int = 0

    @property
    def on_disk(self) -> int:
        """The space used, with each file's last block, which `bytes` leaves out."""
        return self.bytes + self.files * BLOCK


def broken_limit(uses: Mapping[str, DiskUse], limits: Limits, grown: int, free: int) -> str:
    """Why the sandbox must end, if it must. `grown` is what it has added in this activation."""
    for folder, use in uses.items():
        if use.bytes > limits.layer_bytes:
            return Limit.DISK.reason(f"it has over {format_size(limits.layer_bytes)} in {folder}")
        if use.files > limits.layer_files:
            return Limit.DISK.reason(f"it has over {limits.layer_files} files in {folder}")
        if use.depth > MAX_DEPTH:
            return Limit.DISK.reason(f"it has folders nested over {MAX_DEPTH} deep in {folder}")
    if free < RESERVE_BYTES and grown > max(free, FILLING_BYTES):
        return Limit.NODE_DISK.reason(
            f"it wrote {format_size(grown)}, and the node's disk has only {format_size(free)} left"
        )
    return ""


def measure(root: Path, limits: Limits) -> DiskUse:
    """What a tree holds, counted until a limit is passed. It may change meanwhile. No link is followed.

    Each file's last block is left out, so that whatever a save accepted also passes here.
    """
    use = DiskUse()
    levels: list[tuple[int, list[str]]] = []

    def enter(name: str | Path, parent: int | None) -> None:
        folders: list[str] = []
        levels.append((descriptor := os.open(name, _DIRECTORY, dir_fd=parent), folders))
        use.depth = max(use.depth, len(levels) - 1)
        with os.scandir(descriptor) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    use.files += 1
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(entry.name)
                    elif stat.S_ISREG(status.st_mode):
                        use.bytes += max(status.st_blocks * 512 - BLOCK, 0) // max(status.st_nlink, 1)
                if use.files > limits.layer_files:
                    return

    try:
        with suppress(OSError):
            enter(root, None)
        while levels and use.files <= limits.layer_files and use.depth <= MAX_DEPTH:
            descriptor, folders = levels[-1]
            if folders:
                with suppress(OSError):
                    enter(folders.pop(), descriptor)
            else:
                os.close(levels.pop()[0])
    finally:
        for descriptor, _ in levels:
            os.close(descriptor)
    return use


class DiskWatch:
    """Checks one sandbox against the disk limits, more often while the disk is filling."""

    def __init__(
        self,
        folders: Mapping[str, Path],
        deleted_bytes: Callable[[], int],
        limits: Limits,
        root_bytes: Callable[[], int] = int,
        disk: Path | None = None,
    ) -> None:
        """`disk` is a folder on the node's disk. By default it is the first of `folders`."""
        self._folders, self._deleted_bytes, self._limits = folders, deleted_bytes, limits
        self._root_bytes, self._disk = root_bytes, disk or next(iter(folders.values()))
        self.root_bytes = root_bytes()  # At the last check.
        self._poll_at = time.monotonic() + POLL_SECONDS
        self._walk_at = -math.inf
        self._free = 0  # At the last walk.
        self._least: int | None = None
        self._latest = 0

    def is_due(self, *, has_worked: bool = True) -> bool:
        """Whether to call `check` now. If so, it is not due again until `check` has returned."""
        if (now := time.monotonic()) < self._poll_at:
            return False
        walk_at = self._walk_at + (0 if has_worked else QUIET_WALK_SECONDS)
        if now < walk_at and self._free - self._free_now() < FILLING_BYTES:
            self._poll_at = now + POLL_SECONDS
            return False
        self._poll_at = float("inf")
        return True

    async def check(self) -> str:
        try:
            return await asyncio.to_thread(self._check)
        finally:
            self._poll_at = time.monotonic() + POLL_SECONDS

    def _check(self) -> str:
        began, self._free = time.thread_time(), self._free_now()
        uses = {mount: measure(folder, self._limits) for mount, folder in self._folders.items()}
        self.root_bytes = self._root_bytes()
        uses[DELETED], uses[ROOT] = DiskUse(self._deleted_bytes()), DiskUse(self.root_bytes)
        self._walk_at = time.monotonic() + (time.thread_time() - began) / WALK_SHARE
        total, earlier = sum(use.on_disk for use in uses.values()), self._latest
        self._latest, self._least = total, total if self._least is None else min(total, self._least)
        # One that has stopped writing is not to blame for what others fill afterwards.
        return broken_limit(uses, self._limits, total - self._least if total > earlier else 0, self._free)

    def _free_now(self) -> int:
        try:
            return shutil.disk_usage(self._disk).free
        except FileNotFoundError:  # The activation has just ended.
            return self._free
