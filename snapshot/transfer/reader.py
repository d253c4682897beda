"""Reads a snapshot's frames, in parallel and a few packs at a time."""

import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snapshot.catalog import Location
from snapshot.errors import Corrupt
from snapshot.format.packs import WholePack, decompress, pack_key, unseal
from snapshot.format.records import HOLE, Chunk, Frame, Manifest, Space, decode_manifest
from snapshot.repository import Repository
from snapshot.threads import TRANSFER, for_each, in_thread

_READ_AHEAD = 96 << 10  # A small snapshot's data lies just before its manifest.
_WORTH_SKIPPING = 1 << 20

Ranges = NDArray[np.int64]  # rows of address, size, target, position in the target
Deliver = Callable[[memoryview, list[list[int]]], None]  # a frame, and ranges with addresses within it


class _Span(NamedTuple):
    pack: bytes
    offset: int
    data: memoryview


class Reader:
    def __init__(self, repository: Repository) -> None:
        self.has_fetched = False
        self._repository = repository
        self._near_manifest = _Span(b"", 0, memoryview(b""))

    async def manifest(
        self, snapshot: str, at: Location | None = None, *, read_ahead: bool = True
    ) -> Manifest:
        location = at or await self._repository.catalog.locate(snapshot)
        if location is None:
            raise Corrupt(f"the records have no snapshot {snapshot}")

        def read() -> Manifest:
            start = max(0, location.offset - _READ_AHEAD * read_ahead)
            self._near_manifest = self._span(location.pack, start, location.offset + location.length)
            (data,) = self.frames([location])
            return decode_manifest(data)

        manifest = await in_thread(TRANSFER, read)
        if manifest.snapshot != snapshot:
            raise Corrupt(f"holds snapshot {manifest.snapshot}, not {snapshot}", pack_key(location.pack))
        return manifest

    def frames(self, locations: Sequence[Location] | Sequence[Frame]) -> Iterator[bytes]:
        """The content of frames of one pack, given in the order of their offsets. Blocks."""
        pack = locations[0].pack
        cipher = self._repository.keys.pack_cipher(pack)
        span = self._span(pack, locations[0].offset, locations[-1].offset + locations[-1].length)
        whole = None
        for location in locations:
            start = location.offset - span.offset
            compressed = unseal(cipher, location.offset, span.data[start : start + location.length])
            if compressed is None:  # The pack was repacked, or it is damaged.
                whole = whole or WholePack(self._get(pack, 0, None))
                compressed = unseal(cipher, location.offset, whole.sealed(location.offset, location.length))
            if compressed is None:
                raise Corrupt(f"the frame at {location.offset} is altered or cut off", pack_key(pack))
            yield decompress(compressed)

    async def chunks(self, space: Space, chunks: Sequence[Chunk]) -> list[bytes]:
        buffers = [bytearray(chunk.size) for chunk in chunks]

        def deliver(frame: memoryview, ranges: list[list[int]]) -> None:
            for start, size, target, position in ranges:
                buffers[target][position : position + size] = frame[start : start + size]

        rows = [(c.address, c.size, target, 0) for target, c in enumerate(chunks) if c.address != HOLE]
        await self._read(space, np.array(rows, np.int64), deliver)
        return [bytes(buffer) for buffer in buffers]

    async def stream(
        self, space: Space, chunks: Iterable[Chunk], batch_bytes: int, offset: int = 0
    ) -> AsyncIterator[list[bytes]]:
        """The chunks from `offset`, in batches. Large ones are split, since a hole can be of any size."""
        batch, size = [], 0
        for chunk in chunks:
            for start in range(offset, chunk.size, batch_bytes):
                address = HOLE if chunk.address == HOLE else chunk.address + start
                batch.append(Chunk(address, min(batch_bytes, chunk.size - start)))
                if (size := size + batch[-1].size) >= batch_bytes:
                    yield await self.chunks(space, batch)
                    batch, size = [], 0
            offset = max(0, offset - chunk.size)
        if batch:
            yield await self.chunks(space, batch)

    async def fill(self, space: Space, ranges: Ranges, path_of: Callable[[int], bytes]) -> None:
        """Write ranges into files that exist."""

        def deliver(frame: memoryview, ranges: list[list[int]]) -> None:
            by_target = defaultdict(list)
            for start, size, target, position in ranges:
                by_target[target].append((frame[start : start + size], position))
            for target, parts in by_target.items():
                descriptor = os.open(path_of(target), os.O_WRONLY | os.O_NOFOLLOW)
                try:
                    for data, position in parts:
                        while data:
                            written = os.pwrite(descriptor, data, position)
                            data, position = data[written:], position + written
                finally:
                    os.close(descriptor)

        await self._read(space, ranges, deliver)

    async def _read(self, space: Space, ranges: Ranges, deliver: Deliver) -> None:
        if not len(ranges):
            return
        is_slow = len(ranges) > 1000
        by_frame = await in_thread(TRANSFER, _split, space, ranges) if is_slow else _split(space, ranges)

        def fetch(frames: list[Frame]) -> None:
            for frame, data in zip(frames, self.frames(frames), strict=True):
                if len(data) != frame.size:
                    raise Corrupt(f"the frame at {frame.offset} has the wrong size", pack_key(frame.pack))
                deliver(memoryview(data), by_frame[frame.address].tolist())

        requests = neighbours(frame for frame in space.frames if frame.address in by_frame)
        await for_each(requests, lambda frames: in_thread(TRANSFER, fetch, frames), min(6, len(requests)))

    def _span(self, pack: bytes, start: int, end: int) -> _Span:
        near = self._near_manifest
        if near.pack == pack and near.offset <= start and end <= near.offset + len(near.data):
            return near
        return _Span(pack, start, memoryview(self._get(pack, start, end - start)))

    def _get(self, pack: bytes, offset: int, length: int | None) -> bytes:
        self.has_fetched = True
        data = self._repository.store.get(pack_key(pack), offset, length)
        if data is None:
            raise Corrupt("the object is missing", pack_key(pack))
        return data


def neighbours(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Groups of frames that are best read with one request."""
    groups: list[list[Frame]] = []
    for frame in sorted(frames, key=lambda frame: (frame.pack, frame.offset)):
        last = groups[-1][-1] if groups else None
        if last and last.pack == frame.pack and frame.offset - last.offset - last.length < _WORTH_SKIPPING:
            groups[-1].append(frame)
        else:
            groups.append([frame])
    return groups


def _split(space: Space, ranges: Ranges) -> dict[int, Ranges]:
    """Cut ranges at the edges of frames, and group them by the address of their frame."""
    starts = np.array([frame.address for frame in space.frames], np.int64)
    ends = starts + np.array([frame.size for frame in space.frames], np.int64)
    first = np.searchsorted(starts, ranges[:, 0], "right") - 1
    counts = np.searchsorted(starts, ranges[:, 0] + ranges[:, 1]) - first
    if first.min() < 0 or counts.min() < 1:
        raise Corrupt("the snapshot refers to data that its manifest does not list")
    frame = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    address, size, target, position = np.repeat(ranges, counts, axis=0).T
    low = np.maximum(address, starts[frame])
    lengths = np.maximum(np.minimum(address + size, ends[frame]) - low, 0)
    if lengths.sum() != ranges[:, 1].sum():
        raise Corrupt("the snapshot refers to data that its manifest does not list")
    order = np.argsort(frame, kind="stable")
    parts = np.column_stack((low - starts[frame], lengths, target, position + low - address))[order]
    used, firsts = np.unique(frame[order], return_index=True)
    return dict(zip(starts[used].tolist(), np.split(parts, firsts[1:]), strict=True))
