"""Stores a RAM page that differs little from a stored one as edits: the 64-byte lines that changed.

A program that answers one request touches hundreds of pages, most of them in one or two places. Such a page
keeps its old address, and the lines that have changed since are stored beside the page table. Every save
writes all of them again, so a restore follows no chain.
"""

import os

import numpy as np
from numpy.typing import NDArray

from snapshot.content.pages import NEW, Indexes, PageFile, runs
from snapshot.errors import Corrupt
from snapshot.format.records import PAGE

LINE = 64
_LINES = PAGE // LINE
_MOST_IN_A_PAGE = 20  # Beyond this, the whole page is soon cheaper.
_MOST_IN_A_FILE = 4096
_MOST_IN_QUIET_PAGES = 512  # Lines that are carried along although their pages did not change.
_MOST_PAGES_TO_TRY = 2048

Masks = NDArray[np.uint64]  # For each page, a bit for each line that differs from the stored page.


def choose_edits(
    new: PageFile, old: PageFile, sources: Indexes, old_masks: Masks, whole_pages: int
) -> tuple[Indexes, Masks]:
    """`sources` with near matches filled in, and their masks. Only the first `whole_pages` may have edits."""
    sources, masks = sources.copy(), np.append(old_masks, np.zeros(2, np.uint64))[sources]
    quiet = np.flatnonzero(masks)
    kept = _cheapest(masks[quiet], _MOST_IN_QUIET_PAGES) & (quiet < whole_pages)
    changed = np.flatnonzero(sources[:whole_pages] == NEW)
    if 0 < len(changed) <= _MOST_PAGES_TO_TRY:
        bases = changed + _shifts(sources)[changed]
        inside = (bases >= 0) & (bases < old.count)
        changed, bases = changed[inside], bases[inside]
        words = new.gather(changed) != old.gather(bases)
        differing = words.view(np.uint64) != 0  # A line's eight booleans are one number.
        wanted = np.packbits(differing, axis=1, bitorder="little").view("<u8")[:, 0] | old_masks[bases]
        near = _cheapest(wanted, _MOST_IN_A_FILE)
        sources[changed[near]], masks[changed[near]] = bases[near], wanted[near]
    sources[quiet[~kept]], masks[quiet[~kept]] = NEW, 0
    return sources, masks


def encode_edits(file: PageFile, masks: Masks) -> bytes:
    pages = np.flatnonzero(masks)
    lines = file.gather(pages).reshape(-1, _LINES, LINE // 8)[_bits(masks[pages])]
    numbers = _line_numbers(masks).astype("<i8")
    return np.diff(numbers, prepend=0).astype("<i8").tobytes() + lines.tobytes()


def apply_edits(path: bytes, size: int, edits: bytes) -> Masks:
    count, rest = divmod(len(edits), 8 + LINE)
    numbers = np.cumsum(np.frombuffer(edits, "<i8", count))
    if rest or (count and (numbers.min() < 0 or numbers.max() >= size // PAGE * _LINES)):
        raise Corrupt("the edits of a RAM file do not fit it")
    lines = memoryview(edits)[8 * count :]
    with open(path, "r+b", buffering=0) as file:
        for start, end in runs(numbers, 1):
            run = lines[start * LINE : end * LINE]
            if os.pwrite(file.fileno(), run, int(numbers[start]) * LINE) < len(run):
                raise OSError("the disk is full")
    masks = np.zeros(-(-size // PAGE), np.uint64)
    np.bitwise_or.at(masks, numbers // _LINES, np.uint64(1) << (numbers % _LINES).astype(np.uint64))
    return masks


def _shifts(sources: Indexes) -> Indexes:
    """For each page, how far the nearest earlier page that was found has moved."""
    positions = np.arange(len(sources))
    nearest = np.maximum.accumulate(np.where(sources >= 0, positions, -1))
    return np.where(nearest >= 0, sources[nearest] - nearest, 0)


def _cheapest(masks: Masks, budget: int) -> NDArray[np.bool_]:
    counts = np.bitwise_count(masks).astype(np.int64)
    order = np.argsort(counts, kind="stable")
    chosen = np.zeros(len(masks), np.bool_)
    chosen[order[np.cumsum(counts[order]) <= budget]] = True
    return chosen & (counts <= _MOST_IN_A_PAGE)


def _bits(masks: Masks) -> NDArray[np.bool_]:
    bits = np.unpackbits(masks.astype("<u8").view(np.uint8), bitorder="little")
    return bits.reshape(-1, _LINES).astype(np.bool_)


def _line_numbers(masks: Masks) -> Indexes:
    pages = np.flatnonzero(masks)
    rows, lines = np.nonzero(_bits(masks[pages]))
    return pages[rows] * _LINES + lines
