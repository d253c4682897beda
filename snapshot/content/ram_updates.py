"""Updates a resident's RAM image on disk in place, so that a periodic save writes only its changed pages.

The next save needs the last RAM image to compare with. Keeping each new one would have the kernel write all
of it to disk. So the changed pages go into free slots of the previous image's files, and the new image is
deleted while it is still only in the page cache. A restore needs the pages in order again.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from snapshot.content.pages import Indexes, PageFile, open_pages, runs
from snapshot.content.ram import RamState
from snapshot.content.walk import summarize
from snapshot.format.records import PAGE, Ram

_FEWEST_PAGES = 256
_BATCH = 256  # pages


def is_worth_updating(old: RamState, equal_pages: Mapping[bytes, Indexes]) -> bool:
    """Whether the previous image has the same files, and over half of both images is the same."""
    total = sum(map(len, equal_pages.values()))
    equal = sum(int((pages >= 0).sum()) for pages in equal_pages.values())
    largest = max(total, old.summary.disk_bytes // PAGE, _FEWEST_PAGES)
    return old.addresses.keys() == equal_pages.keys() and 2 * equal > largest


def update(
    old_dir: Path, old: RamState, new_dir: Path, new: RamState, equal_pages: Mapping[bytes, Indexes]
) -> RamState:
    """Make `old_dir` hold the image of `new_dir`. After an error, it holds neither."""
    slots = {}
    for name, equals in equal_pages.items():
        with (
            open(new_dir / os.fsdecode(name), "rb", buffering=0) as source,
            open(old_dir / os.fsdecode(name), "r+b", buffering=0) as target,
        ):
            places = np.frombuffer(old.slots[name], np.int64) if old.slots else None
            pages = open_pages(source.fileno(), is_new=True)
            slots[name] = _update_file(pages, equals, target.fileno(), places).tobytes()
    return replace(new, summary=summarize(old_dir), slots=slots)


def _update_file(new: PageFile, equals: Indexes, target: int, old_slots: Indexes | None) -> Indexes:
    slots, changed = equals.copy(), np.flatnonzero(equals < 0)
    kept = equals >= 0
    if old_slots is not None:
        slots[kept] = old_slots[equals[kept]]
    # The pages that change at every save gather in the last slots, where a few writes replace them all.
    is_free = np.ones(max(new.count + len(changed), int(slots.max(initial=0)) + 1), np.bool_)
    is_free[slots[kept]] = False
    slots[changed] = np.sort(np.flatnonzero(is_free)[::-1][: len(changed)])
    for first in range(0, len(changed), _BATCH):
        batch = changed[first : first + _BATCH]
        data, places = new.gather(batch).data.cast("B"), slots[batch]
        for start, end in runs(places, 1):
            run = data[start * PAGE : end * PAGE]
            if os.pwrite(target, run, places[start] * PAGE) < len(run):
                raise OSError("the disk is full")
    return slots


def put_in_order(directory: Path, state: RamState, ram: Ram, target: Path) -> RamState:
    """Write an updated image into the empty folder `target`, as its sandbox wrote it."""
    if not state.summary.describes(directory):
        raise OSError("a RAM image has changed on disk")
    for name, file in ram.files.items():
        slots = np.frombuffer(state.slots[name], np.int64)
        with (
            open(directory / os.fsdecode(name), "rb", buffering=0) as source,
            open(target / os.fsdecode(name), "xb") as copy,
        ):
            pages = open_pages(source.fileno())
            for first in range(0, len(slots), _BATCH):
                data = pages.gather(slots[first : first + _BATCH]).data.cast("B")
                copy.write(data[: file.size - first * PAGE])
    return replace(state, summary=summarize(target), slots={})
