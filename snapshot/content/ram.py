"""A RAM image: a flat directory of files, each stored as a table with the address of every page."""

import os
import stat
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from snapshot.content.compaction import TINY_BYTES
from snapshot.content.edits import Masks, apply_edits, choose_edits, encode_edits
from snapshot.content.pages import (
    NEW,
    Fingerprints,
    Indexes,
    PageFile,
    PageMatch,
    ShuffledPageFile,
    open_pages,
    runs,
)
from snapshot.content.walk import Summarizer, TreeSummary, summarize, walk
from snapshot.errors import Corrupt, SnapshotError
from snapshot.format.records import HOLE, PAGE, Chunk, Ram, RamFile, Space, check_name
from snapshot.threads import DISK, in_thread
from snapshot.transfer.reader import Reader
from snapshot.transfer.writer import FRAME_BYTES, Addresses, SpaceWriter, chunk_ranges, live_bytes

_PAGES_PER_PIECE = 4096


class RamState(msgspec.Struct, array_like=True):
    """The page addresses and fingerprints of a RAM directory that equals a snapshot's."""

    summary: TreeSummary
    addresses: dict[bytes, bytes]
    prints: dict[bytes, bytes] = {}  # empty after a download, until a save needs them
    masks: dict[bytes, bytes] = {}  # only for files with edits
    slots: dict[bytes, bytes] = {}  # where each page lies, once `ram_updates` has changed the directory


@dataclass
class _File:
    pages: PageFile
    addresses: Addresses  # in the parent's space, or HOLE, or NEW
    masks: Masks
    prints: Fingerprints
    unchanged: bool
    equals: Indexes  # for each page, an equal one of the previous image, or else a negative number


Previous = tuple[Path, RamState] | None


def read_ram(files: ExitStack, directory: Path, parent: Ram, previous: Previous) -> "SmallRam | RamDelta":
    """A new RAM image, ready to be written. `files` keeps it open."""
    summarizer, sizes = Summarizer(), {}
    for found in walk(directory):
        if not stat.S_ISREG(found.status.st_mode):
            raise SnapshotError(f"{os.fsdecode(found.name)!r} in the RAM image is not a regular file")
        summarizer.add(found)
        sizes[found.name] = found.status.st_size
    kind = SmallRam if sum(sizes.values()) <= TINY_BYTES else RamDelta
    return kind(files, directory, sizes, summarizer.finish(), parent, previous)


@dataclass
class _NewRam:
    _opened: ExitStack
    _directory: Path
    sizes: dict[bytes, int]
    _summary: TreeSummary
    _parent: Ram
    _previous: Previous


@dataclass
class SmallRam(_NewRam):
    """An image that costs less to write whole than to match."""

    def __post_init__(self) -> None:
        self._files = {name: _read_file(self._directory, name) for name in self.sizes}

    def is_unchanged(self) -> bool:
        if not self._previous or self.sizes != {name: file.size for name, file in self._parent.files.items()}:
            return False
        directory, state = self._previous
        return (
            state.summary.describes(directory)
            and not state.slots
            and all(data == _read_file(directory, name) for name, data in self._files.items())
        )

    def reused(self) -> Space:
        return Space()

    def write(self, writer: SpaceWriter) -> tuple[Ram, RamState]:
        stored, tables = {}, {}
        for name, data in self._files.items():
            padded = data + bytes(-len(data) % PAGE)
            address = writer.append(padded)
            table = np.arange(address, address + len(padded), PAGE)
            tables[name] = table.tobytes()
            stored[name] = RamFile(len(data), _store_table(table, writer))
        return Ram(writer.finish_without_parent(), stored), RamState(self._summary, tables)


def _read_file(directory: Path, name: bytes) -> bytes:
    with open(bytes(directory) + b"/" + name, "rb", buffering=0) as file:
        return file.readall()


@dataclass
class RamDelta(_NewRam):
    """An image that is matched against its parent's, page by page."""

    def __post_init__(self) -> None:
        previous = self._previous
        if previous and not previous[1].summary.describes(previous[0]):
            previous = None
        self._files = {name: self._match(name, previous) for name in self.sizes}

    def is_unchanged(self) -> bool:
        same_names = self._files.keys() == self._parent.files.keys()
        return same_names and all(file.unchanged for file in self._files.values())

    def equal_pages(self) -> dict[bytes, Indexes]:
        return {name: file.equals for name, file in self._files.items()}

    def reused(self) -> Space:
        """The parent's space, with the live bytes that this image would leave in it."""
        frames = self._parent.space.frames
        live = live_bytes(frames, *_ranges([file.addresses for file in self._files.values()], []))
        return Space([replace(frame, live=size) for frame, size in zip(frames, live, strict=True)])

    def write(self, writer: SpaceWriter) -> tuple[Ram, RamState]:
        tables = {name: _write_pages(file, writer) for name, file in self._files.items()}
        writer.end_frame()
        writer.offer(piece for file in self._parent.files.values() for piece in file.table)
        stored = {
            name: RamFile(self.sizes[name], _store_table(table, writer)) for name, table in tables.items()
        }
        edited = {name: file for name, file in self._files.items() if file.masks.any()}
        for name, file in edited.items():
            stored[name].edits = writer.store(encode_edits(file.pages, file.masks))
        pieces = [piece for file in stored.values() for piece in file.pieces()]
        state = RamState(
            self._summary,
            {name: table.tobytes() for name, table in tables.items()},
            {name: file.prints.tobytes() for name, file in self._files.items()},
            {name: file.masks.tobytes() for name, file in edited.items()},
        )
        return Ram(writer.finish(*_ranges(list(tables.values()), pieces)), stored), state

    def _match(self, name: bytes, previous: Previous) -> _File:
        pages, old = self._open(self._directory, name, is_new=True), PageFile(-1, -1)
        old_addresses, old_prints = np.empty(0, np.int64), np.empty(0, np.uint64)
        if previous and name in self._parent.files:
            old = self._open(previous[0], name)
            if (slots := previous[1].slots.get(name)) is not None:
                old = ShuffledPageFile(old, np.frombuffer(slots, np.int64), self._parent.files[name].size)
            old_addresses = np.frombuffer(previous[1].addresses[name], np.int64)
            known = previous[1].prints.get(name)
            old_prints = old.fingerprints() if known is None else np.frombuffer(known, np.uint64)
        match = PageMatch(pages, old, old_prints)
        # The negative sources, NEW and ZERO, index the two values that are appended here.
        addresses = np.append(old_addresses, (NEW, HOLE))
        old_masks = np.zeros(old.count, np.uint64)
        if previous and old.count and name in previous[1].masks:
            old_masks = np.frombuffer(previous[1].masks[name], np.uint64)
        unchanged = pages.size == old.size and _is_same(match.sources, addresses, old_masks)
        sources, masks = choose_edits(pages, old, match.sources, old_masks, pages.size // PAGE)
        return _File(pages, addresses[sources], masks, match.prints, unchanged, match.sources)

    def _open(self, directory: Path, name: bytes, *, is_new: bool = False) -> PageFile:
        descriptor = os.open(bytes(directory) + b"/" + name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        self._opened.callback(os.close, descriptor)
        return open_pages(descriptor, is_new=is_new)


def _is_same(sources: Addresses, addresses: Addresses, old_masks: Masks) -> bool:
    """Whether each page is where it was, or has the same address and no edits either before or now."""
    moved = np.flatnonzero(sources != np.arange(len(sources)))
    masks = np.append(old_masks, np.zeros(2, np.uint64))
    same_address = np.array_equal(addresses[sources[moved]], addresses[moved])
    return same_address and not masks[moved].any() and not masks[sources[moved]].any()


def _write_pages(file: _File, writer: SpaceWriter) -> Addresses:
    table = file.addresses.copy()
    missing = np.flatnonzero((table == NEW) | ((table >= 0) & ~writer.holds_each(table, PAGE)))
    file.masks[missing] = 0
    for start in range(0, len(missing), FRAME_BYTES // PAGE):
        batch = missing[start : start + FRAME_BYTES // PAGE]
        address = writer.append(file.pages.gather(batch).data.cast("B"))
        table[batch] = np.arange(address, address + len(batch) * PAGE, PAGE)
    return table


def _ranges(tables: list[Addresses], pieces: list[Chunk]) -> tuple[Addresses, Addresses]:
    addresses, sizes = chunk_ranges(pieces)
    addresses = np.concatenate([addresses, *(table[table >= 0] for table in tables)])
    return addresses, np.concatenate([sizes, np.full(len(addresses) - len(sizes), PAGE)])


def _store_table(table: Addresses, writer: SpaceWriter) -> list[Chunk]:
    pieces = []
    for start in range(0, len(table), _PAGES_PER_PIECE):
        steps = table[start : start + _PAGES_PER_PIECE].astype("<i8")
        steps[1:] -= table[start : start + len(steps) - 1]
        pieces.append(writer.store(steps.tobytes()))
    return pieces


async def restore_ram(reader: Reader, ram: Ram, directory: Path) -> RamState:
    pieces = iter(await reader.chunks(ram.space, [piece for f in ram.files.values() for piece in f.pieces()]))
    paths = [bytes(directory) + b"/" + name for name in ram.files]
    tables, edits = {}, {}

    def lay_out() -> Addresses:
        directory.mkdir()
        ranges = [np.empty((0, 4), np.int64)]
        for target, (name, file) in enumerate(ram.files.items()):
            check_name(name)
            parts = [np.cumsum(np.frombuffer(next(pieces), "<i8")) for _ in file.table]
            table = np.concatenate([np.empty(0, np.int64), *parts])
            if len(table) != -(-file.size // PAGE):
                raise Corrupt("a page table does not fit its file")
            tables[name] = table.tobytes()
            if file.edits:
                edits[name] = paths[target], file.size, next(pieces)
            with open(paths[target], "xb") as created:
                created.truncate(file.size)
            ranges.append(_file_ranges(table, file.size, target))
        return np.concatenate(ranges)

    await reader.fill(ram.space, await in_thread(DISK, lay_out), paths.__getitem__)
    masks = {name: (await in_thread(DISK, apply_edits, *edit)).tobytes() for name, edit in edits.items()}
    return RamState(summarize(directory), tables, masks=masks)


def _file_ranges(table: Addresses, size: int, target: int) -> Addresses:
    # Holes become far apart from every address, so that no run includes one.
    apart = np.where(table == HOLE, -2 * PAGE, table)
    starts, ends = np.fromiter(runs(apart, PAGE), np.dtype((np.int64, 2))).T
    sizes = np.minimum(ends * PAGE, size) - starts * PAGE
    ranges: Addresses = np.column_stack((table[starts], sizes, np.full(len(starts), target), starts * PAGE))
    return np.compress(table[starts] != HOLE, ranges, axis=0)
