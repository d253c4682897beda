"""The CPU priority of sandboxes, and their weights and limits where this process may make cgroups.

All of a node's sandboxes share one group, and each that has a limit gets its own group inside that.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

PERIOD_MICROSECONDS = 100_000
SHARED, PREFIX = "ax-sandboxes", "ax-sandbox-"
WEIGHT_PER_CORE = 0.5  # Of one ordinary thread's.
NICENESS = 10  # A tenth of an ordinary thread's weight.


class CpuLimits:
    def __init__(self, own: Path, unified: bool) -> None:
        self._parent, self._unified = own / SHARED, unified

    @classmethod
    def detect(cls) -> CpuLimits | None:
        groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        legacy = [path for _, controllers, path in groups if "cpu" in controllers.split(",")]
        if legacy:
            limits = cls(Path("/sys/fs/cgroup/cpu" + legacy[0]), unified=False)
        else:
            limits = cls(Path("/sys/fs/cgroup" + (groups[-1][2] if groups else "")), unified=True)
        weight = WEIGHT_PER_CORE * len(os.sched_getaffinity(0))
        unified = {"cpu.weight": min(round(100 * weight), 10_000)}
        try:
            limits._make(limits._parent, unified, {"cpu.shares": round(1024 * weight)})
            limits.confine([], 1).rmdir()
        except OSError:
            return None
        for group in limits._parent.glob(PREFIX + "*"):  # What killed workers left.
            with suppress(OSError):  # The kernel refuses for groups that are in use.
                group.rmdir()
        return limits

    def add(self, pid: int) -> None:
        """Put a process, with all its threads, in the shared group."""
        _set(self._parent / "cgroup.procs", pid)

    def confine(self, pids: Iterable[int], cores: float) -> Path:
        """Limit processes to `cores` in a new cgroup. The caller removes it once they have ended."""
        group = self._parent / f"{PREFIX}{secrets.token_hex(8)}"
        quota = max(1000, round(cores * PERIOD_MICROSECONDS))
        legacy = {"cpu.cfs_period_us": PERIOD_MICROSECONDS, "cpu.cfs_quota_us": quota}
        self._make(group, {"cpu.max": f"{quota} {PERIOD_MICROSECONDS}"}, legacy)
        for pid in pids:
            _set(group / "cgroup.procs", pid)
        return group

    def _make(self, group: Path, unified: Mapping[str, object], legacy: Mapping[str, object]) -> None:
        """Make a group, with the settings for this host's version of cgroups."""
        group.mkdir(exist_ok=True)
        try:
            if self._unified:  # No other kind may sit below a group that has processes of its own.
                _set(group / "cgroup.type", "threaded")
                _set(group.parent / "cgroup.subtree_control", "+cpu")
            for name, value in (unified if self._unified else legacy).items():
                _set(group / name, value)
        except OSError:
            group.rmdir()
            raise


def lower_priority(pids: Iterable[int], cgroups: CpuLimits | None) -> None:
    """Put processes, and their future children, behind those that keep the cluster alive. It blocks.

    Niceness weighs each thread alone. In the shared cgroup, any number of sandboxes weigh as much as a few.
    """
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                with suppress(ProcessLookupError):
                    niceness = max(NICENESS, os.getpriority(os.PRIO_PROCESS, thread))
                    os.setpriority(os.PRIO_PROCESS, thread, niceness)
            if cgroups:
                cgroups.add(pid)


def _set(file: Path, value: object) -> None:
    # Never create: the folder may not be a cgroup at all.
    with open(os.open(file, os.O_WRONLY), "wb", buffering=0) as setting:
        setting.write(str(value).encode())
