"""The file of a RAM image that holds the sandbox's pages."""

from __future__ import annotations

import mmap
import os
from contextlib import suppress
from pathlib import Path

NAME = "pages.img"
LEAST_PREALLOCATED = 32 << 20  # Below that, writing pages is a small part of a pause.


def size(ram_dir: Path) -> int:
    return (ram_dir / NAME).stat().st_size


def written_bytes(ram_dir: Path) -> int:
    """About how much of the file is pages, and not zeros that `preallocate` left."""
    status = (ram_dir / NAME).stat()
    return min(status.st_size, status.st_blocks * 512)


def preallocate(ram_dir: Path, expected: int) -> None:
    """Make the file, as zeros that are in the page cache and not on the disk. It blocks.

    Allocating the page cache is most of the cost of writing a new file, and this needs no pause. If fewer
    pages are then written, zeros follow them, which no restore reads and no snapshot stores.
    """
    length = max(expected - expected % mmap.PAGESIZE, mmap.PAGESIZE)
    with (
        suppress(OSError),  # The save will meet the cause.
        open(ram_dir / NAME, "x+b", buffering=0) as file,
        open(os.devnull, "wb", buffering=0) as nowhere,
    ):
        file.truncate(length)
        # Populating a mapping would do the same, but hold up the worker's other threads meanwhile.
        while os.sendfile(nowhere.fileno(), file.fileno(), None, length):
            pass
