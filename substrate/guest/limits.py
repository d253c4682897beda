"""Shows the sandbox's limits in cgroup files and in its CPU affinity. The worker enforces them.

The files are plain ones. Mounting gVisor's cgroup file system would add to the kernel state of every wake.
"""

from __future__ import annotations

import math
import os

FOLDER = "/sys/fs/cgroup"
PERIOD_MICROSECONDS = 100_000


def memory() -> int:
    """The memory limit, which runsc reports as the machine's size."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def show_memory(limit: int) -> None:
    _write({"memory.max": limit, "memory/memory.limit_in_bytes": limit})


def show_cpu(cores: float) -> None:
    """Show the CPU limit (0 for none). Call it before any process starts: each inherits the affinity."""
    quota = math.ceil(cores * PERIOD_MICROSECONDS)
    _write({"cpu.max": f"{quota or 'max'} {PERIOD_MICROSECONDS}"})
    _write({"cpu/cpu.cfs_quota_us": quota or -1, "cpu/cpu.cfs_period_us": PERIOD_MICROSECONDS})
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: math.ceil(cores)])


def _write(files: dict[str, object]) -> None:
    for name, value in files.items():
        os.makedirs(os.path.dirname(path := f"{FOLDER}/{name}"), exist_ok=True)
        with open(path, "wb", buffering=0) as file:
            file.write(f"{value}\n".encode())
