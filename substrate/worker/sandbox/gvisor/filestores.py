"""The files on the node's disk in which gVisor keeps what a sandbox writes to its root and to /tmp.

They have no names, so they end with the sandbox. A checkpoint writes their content into the RAM image.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

# In a RAM image that was taken with filestores, this file says how many of its bytes are memory. An image
# restores only with as many filestores as it had, and those of release 0.1.0 had none.
MEMORY_FILE = "memory-bytes"


def are_needed_by(ram_dir: Path | None) -> bool:
    return ram_dir is None or (ram_dir / MEMORY_FILE).exists()


def record_memory(ram_dir: Path, size: int) -> None:
    (ram_dir / MEMORY_FILE).write_text(f"{size}\n")


def memory_part(ram_dir: Path, size: int) -> int:
    """How much of `size`, the pages of a RAM image, goes to memory and not to filestores."""
    with suppress(FileNotFoundError):
        return min(size, int((ram_dir / MEMORY_FILE).read_text()))
    return size


def find(pid: int) -> frozenset[str]:
    """The filestores, as paths in /proc, of a sandbox that has not run, and so holds no actor's file."""
    found = set()
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if os.path.basename(os.readlink(entry.path)).startswith(
                ("runsc-filestore-", ".gvisor.filestore")
            ):
                found.add(entry.path)
    return frozenset(found)


def used_bytes(paths: frozenset[str]) -> int:
    with suppress(OSError):  # The sandbox has ended.
        return sum({status.st_ino: status.st_blocks * 512 for status in map(os.stat, paths)}.values())
    return 0
