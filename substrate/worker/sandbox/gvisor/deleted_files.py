"""Detects deleted open files that runsc cannot save, and builds the guest command that relocates them."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence

from substrate.guest.relocator import SEARCH
from substrate.worker.sandbox.gvisor.layout import guest_command

# Current releases save deleted files themselves, but by reading them whole into memory.
MOST_BYTES_IN_MEMORY = 64 << 20


def are_too_large(files: Sequence[os.stat_result]) -> bool:
    """Whether the deleted files are too large to read into memory. The holes of sparse files count too."""
    return sum(file.st_size for file in files) > MOST_BYTES_IN_MEMORY


def would_split_a_hard_link(writable: Sequence[os.stat_result]) -> bool:
    """Whether a writable deleted file has another name, which its restored copy's writes would miss."""
    return any(file.st_nlink for file in writable)


def remedy(
    files: Sequence[os.stat_result], folders: Sequence[str], started_ns: int, *, rebuilt: bool
) -> list[str]:
    """The guest command that swaps deleted files for named copies, so that a save can succeed.

    `files` are those that the sandbox holds, and `started_ns` is when it got its folders. After a folder was
    `rebuilt` for a rename, gVisor takes the files that were open in it for deleted.
    """

    def has_another_name(file: os.stat_result) -> bool:
        # A file that was deleted from a read-only base keeps its link count, but also its old ctime.
        return stat.S_ISREG(file.st_mode) and file.st_nlink > 0 and file.st_ctime_ns >= started_ns

    search = [SEARCH] if rebuilt or any(map(has_another_name, files)) else []
    return [*guest_command("relocation.main"), *search, *folders]
