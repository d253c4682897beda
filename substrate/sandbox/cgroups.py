"""CPU limits, where this process may make cgroups below its own."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PERIOD_MICROSECONDS = 100_000
PREFIX = "ax-sandbox-"


class CpuLimits:
    def __init__(self, parent: Path, unified: bool) -> None:
        self._parent, self._unified = parent, unified

    @classmethod
    def detect(cls) -> CpuLimits | None:
        groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        legacy = [path for _, controllers, path in groups if "cpu" in controllers.split(",")]
        if legacy:
            limits = cls(Path("/sys/fs/cgroup/cpu" + legacy[0]), unified=False)
        else:
            limits = cls(Path("/sys/fs/cgroup" + (groups[-1][2] if groups else "")), unified=True)
        try:
            limits.confine([], 1).rmdir()
        except OSError:
            return None
        limits._sweep()
        return limits

    def confine(self, pids: Iterable[int], cores: float) -> Path:
        """Returns the group, which the caller removes once its processes have ended."""
        group = self._parent / f"{PREFIX}{secrets.token_hex(8)}"
        quota = max(1000, round(cores * PERIOD_MICROSECONDS))
        group.mkdir()
        try:
            if self._unified:
                # Only a threaded group may sit below one that has processes of its own.
                _set(group / "cgroup.type", "threaded")
                _set(self._parent / "cgroup.subtree_control", "+cpu")
                _set(group / "cpu.max", f"{quota} {PERIOD_MICROSECONDS}")
            else:
                _set(group / "cpu.cfs_period_us", str(PERIOD_MICROSECONDS))
                _set(group / "cpu.cfs_quota_us", str(quota))
        except OSError:
            group.rmdir()
            raise
        for pid in pids:
            _set(group / "cgroup.procs", str(pid))
        return group

    def _sweep(self) -> None:
        """Remove what killed workers left. The kernel refuses for groups that are in use."""
        for group in self._parent.glob(PREFIX + "*"):
            with suppress(OSError):
                group.rmdir()


def _set(file: Path, value: str) -> None:
    descriptor = os.open(file, os.O_WRONLY)  # Never create: the folder may not be a cgroup at all.
    try:
        os.write(descriptor, value.encode())
    finally:
        os.close(descriptor)
