"""Finds each page of a RAM file in the previous one, wherever it has moved.

A fingerprint only proposes a page. A page is reused only after a comparison of all its bytes.
"""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import wait

import numpy as np
from numpy.typing import NDArray

from snapshot.format.records import PAGE
from snapshot.threads import COMPUTE

ZERO = -1
NEW = -2

_WORDS = PAGE // 8
_BLOCK = 128  # pages read at once; two blocks fit a core's cache
_SEGMENT = 8192  # pages for one thread
_MOST_MAPPED = 64 << 20  # A file so small that has just been written is still in the page cache.
_WEIGHTS = np.frombuffer(np.random.PCG64(1).random_raw(_WORDS), np.uint64) | np.uint64(1)

Pages = NDArray[np.uint64]
Fingerprints = NDArray[np.uint64]
Indexes = NDArray[np.int64]


class PageFile:
    """A file as pages, the last one padded with zeros."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self.size = size
        self.count = -(-size // PAGE)

    def read(self, first: int, into: Pages) -> Pages:
        self._read(first, into.data.cast("B"))
        return into

    def gather(self, indexes: Indexes, into: Pages | None = None) -> Pages:
        pages = np.empty((len(indexes), _WORDS), np.uint64) if into is None else into
        if len(indexes):
            flat, firsts = pages.data.cast("B"), indexes.tolist()
            for start, end in runs(indexes, 1):
                self._read(firsts[start], flat[start * PAGE : end * PAGE])
        return pages

    def _read(self, first: int, into: memoryview) -> None:
        count = os.preadv(self._descriptor, [into], first * PAGE)
        if count < len(into):
            if count != self.size - first * PAGE:
                raise OSError("a RAM file changed while it was being saved")
            into[count:] = bytes(len(into) - count)

    def fingerprints(self) -> Fingerprints:
        prints = np.empty(self.count, np.uint64)
        buffer = np.empty((min(_BLOCK, self.count), _WORDS), np.uint64)
        for first in range(0, self.count, _BLOCK):
            prints[first : first + _BLOCK] = _fingerprint(self.read(first, buffer[: self.count - first]))
        return prints


class _MappedPageFile(PageFile):
    """A file that is read in place. It must be in the page cache: an error of the disk would be a SIGBUS."""

    def __init__(self, descriptor: int, size: int) -> None:
        super().__init__(descriptor, size)
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        mapping = mmap.mmap(descriptor, size - size % PAGE, flags, mmap.PROT_READ)
        self._whole = np.frombuffer(mapping, np.uint64).reshape(-1, _WORDS)

    def read(self, first: int, into: Pages) -> Pages:
        pages = self._whole[first : first + len(into)]
        return pages if len(pages) == len(into) else super().read(first, into)

    def gather(self, indexes: Indexes, into: Pages | None = None) -> Pages:
        pages = self._whole.take(indexes, axis=0, out=into, mode="clip")
        partial = indexes >= len(self._whole)
        if partial.any():
            pages[partial] = super().gather(indexes[partial])
        return pages


class ShuffledPageFile(PageFile):
    """A file of `size` bytes, whose pages lie at the given slots of another."""

    def __init__(self, holder: PageFile, slots: Indexes, size: int) -> None:
        self._holder, self._slots = holder, slots
        self.size, self.count = size, len(slots)

    def read(self, first: int, into: Pages) -> Pages:
        return self._holder.gather(self._slots[first : first + len(into)], into)

    def gather(self, indexes: Indexes, into: Pages | None = None) -> Pages:
        return self._holder.gather(self._slots[indexes], into)


def open_pages(descriptor: int, *, is_new: bool = False) -> PageFile:
    size = os.fstat(descriptor).st_size
    return (_MappedPageFile if is_new and PAGE <= size <= _MOST_MAPPED else PageFile)(descriptor, size)


def runs(values: Indexes, step: int) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch in which values rise by `step`."""
    breaks = ((values[1:] - values[:-1] != step).nonzero()[0] + 1).tolist()
    return zip([0, *breaks], [*breaks, len(values)], strict=True) if len(values) else iter(())


class PageMatch:
    """`sources` gives, for each page of `new`, an equal page of `old`, or ZERO, or NEW."""

    def __init__(self, new: PageFile, old: PageFile, old_prints: Fingerprints) -> None:
        self.sources: Indexes = np.full(new.count, NEW, np.int64)
        self.prints: Fingerprints = np.zeros(new.count, np.uint64)
        self._new = new
        self._old = old
        self._old_prints = old_prints
        self._order = np.argsort(old_prints)
        self._sorted_prints = old_prints[self._order]
        segments = range(0, new.count, _SEGMENT)
        if len(segments) > 1:
            jobs = [COMPUTE.submit(self._match_segment, start) for start in segments]
            for job in wait(jobs).done:
                job.result()
        elif segments:
            self._match_segment(0)

    def _match_segment(self, start: int) -> None:
        end = min(start + _SEGMENT, self._new.count)
        new_buffer, old_buffer = np.empty((2, min(_BLOCK, end - start), _WORDS), np.uint64)
        shift = 0  # Memory that was inserted or freed moves all later pages alike.
        for first in range(start, end, _BLOCK):
            pages = self._new.read(first, new_buffer[: end - first])
            sources = self.sources[first : first + len(pages)]
            prints = self.prints[first : first + len(pages)]
            guess = first + shift
            overlap = min(len(pages), self._old.count - guess)
            if overlap > 0:
                expected = self._old.read(guess, old_buffer[:overlap])
                same = (pages[:overlap] == expected).all(axis=1).nonzero()[0]
                sources[same] = guess + same
                prints[same] = self._old_prints[guess + same]
                if len(same) == len(pages):
                    continue
            rest = (sources == NEW).nonzero()[0]
            differing = pages if len(rest) == len(pages) else pages[rest]
            prints[rest] = _fingerprint(differing)
            sources[rest] = found = self._search(differing, prints[rest])
            moved = (found >= 0).nonzero()[0]
            if len(moved) > len(pages) // 4:
                shift = int(found[moved[-1]] - rest[moved[-1]]) - first

    def _search(self, pages: Pages, prints: Fingerprints) -> Indexes:
        found = np.full(len(pages), NEW, np.int64)
        blank = (prints == 0).nonzero()[0]
        if len(blank):
            found[blank[~pages[blank].any(axis=1)]] = ZERO
        if self._old.count:
            known, order = self._sorted_prints, self._order
            slots = np.minimum(np.searchsorted(known, prints), len(known) - 1)
            hits = ((known[slots] == prints) & (found == NEW)).nonzero()[0]
            if len(hits):
                proposed = order[slots[hits]]
                equal = (self._old.gather(proposed) == pages[hits]).all(axis=1)
                found[hits[equal]] = proposed[equal]
        return found


def _fingerprint(pages: Pages) -> Fingerprints:
    prints: Fingerprints = np.einsum("ij,j->i", pages, _WEIGHTS)
    return prints
