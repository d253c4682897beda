"""The writing side of a save. It runs in one thread and holds a bounded amount of data."""

import asyncio
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable, Set
from concurrent.futures import Future, wait

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from snapshot.errors import StoreError
from snapshot.format.keys import Keys
from snapshot.format.packs import compress
from snapshot.format.records import HOLE, Chunk, Frame, Space
from snapshot.threads import COMPUTE
from snapshot.transfer.publisher import Publisher, Unplaced, place

FRAME_BYTES = 512 << 10
PACK_BYTES = 4 << 20
_INLINE_BYTES = 4 * FRAME_BYTES  # A small save is not worth a hop to other threads.
_COMPRESSING = 8
_UPLOADING = 4

Addresses = NDArray[np.int64]
FrameSink = Callable[[Frame, bytes], None]


class Upload:
    """Compresses frames and sends each pack as it fills."""

    def __init__(self, publisher: Publisher, snapshot: str) -> None:
        self.uploaded_bytes = 0
        self._abandoned = False
        self._publisher = publisher
        self._snapshot = snapshot
        self._loop = asyncio.get_running_loop()
        self._added_bytes = 0
        self._compressing: deque[tuple[Frame, Future[bytes]]] = deque()
        self._tail: Unplaced = []
        self._tail_bytes = 0
        self._uploading: deque[Future[None]] = deque()

    def add(self, frame: Frame, data: bytes) -> None:
        if self._abandoned:
            raise StoreError("the save was cancelled")
        self._added_bytes += len(data)
        if self._added_bytes <= _INLINE_BYTES:
            self._gather(frame, compress(data))
            return
        self._compressing.append((frame, COMPUTE.submit(compress, data)))
        if len(self._compressing) > _COMPRESSING:
            self._gather_oldest()

    def abandon(self) -> None:
        self._abandoned = True

    def finish(self) -> Unplaced:
        """Wait for the full packs, and return the frames that will go up with the manifest."""
        while self._compressing:
            self._gather_oldest()
        while self._uploading:
            self._uploading.popleft().result()
        return self._tail

    def wait(self) -> None:
        """Let uploads end, so that none registers after a failed snapshot has been forgotten."""
        wait(self._uploading)

    def _gather_oldest(self) -> None:
        frame, compressed = self._compressing.popleft()
        self._gather(frame, compressed.result())

    def _gather(self, frame: Frame, compressed: bytes) -> None:
        if self._tail_bytes >= PACK_BYTES:
            if len(self._uploading) >= _UPLOADING:
                self._uploading.popleft().result()
            pack = self._publisher.new_pack()
            place(pack, self._tail)
            self._tail, self._tail_bytes = [], 0
            self.uploaded_bytes += pack.size
            sending = self._publisher.upload(pack, [self._snapshot])
            self._uploading.append(asyncio.run_coroutine_threadsafe(sending, self._loop))
        self._tail.append((frame, compressed))
        self._tail_bytes += len(compressed)


class SpaceWriter:
    """Continues a parent's space, less the frames of the packs that this save retires."""

    def __init__(self, sink: FrameSink, keys: Keys, parent: Space, retired: Set[bytes] | None) -> None:
        """With None for `retired`, the parent is no longer stored, and none of its frames may be used."""
        self.sealed_end = parent.sealed_end
        self._sink = sink
        self._keys = keys
        self._stored = [] if retired is None else parent.frames
        self._frames = [replace(frame) for frame in self._stored if frame.pack not in (retired or ())]
        self._kept = {frame.address for frame in self._frames}
        self._inherited = len(self._frames)
        self._end = parent.end
        self._buffer: list[bytes | memoryview] = []
        self._buffered = 0
        self._known: dict[bytes, Chunk] = {}
        # The stretches of addresses that survive, after one that holds nothing.
        self._starts, self._ends = [HOLE], [HOLE]
        for frame in self._frames:
            if frame.address != self._ends[-1]:
                self._starts.append(frame.address)
                self._ends.append(frame.address)
            self._ends[-1] += frame.size

    def holds(self, chunk: Chunk) -> bool:
        stretch = bisect_right(self._starts, chunk.address) - 1
        return chunk.address == HOLE or chunk.address + chunk.size <= self._ends[stretch]

    def holds_each(self, addresses: Addresses, size: int) -> NDArray[np.bool_]:
        stretches = np.searchsorted(self._starts, addresses, "right") - 1
        held: NDArray[np.bool_] = addresses + size <= np.array(self._ends)[stretches]
        return held

    def keep(self, chunk: Chunk) -> Chunk:
        """Go on using a chunk of the parent, although its pack was to be retired."""
        if not self._stored:
            raise StoreError("a file changed during the save, and the snapshot that held it was given up")
        first = bisect_right(self._stored, chunk.address, key=_address) - 1
        last = bisect_right(self._stored, chunk.address + chunk.size - 1, key=_address)
        for frame in self._stored[first:last]:
            if frame.address not in self._kept:
                self._kept.add(frame.address)
                insort(self._frames, replace(frame), key=_address)
        return chunk

    def offer(self, chunks: Iterable[Chunk]) -> None:
        """Let `store` reuse these chunks of the parent."""
        for chunk in chunks:
            if chunk.digest not in self._known and self.holds(chunk):
                self._known[chunk.digest] = chunk

    def store(self, data: bytes | memoryview) -> Chunk:
        digest = self._keys.digest(data)
        if digest not in self._known:
            self._known[digest] = Chunk(self.append(data), len(data), digest)
        return self._known[digest]

    def append(self, data: bytes | memoryview) -> int:
        """Returns the address of `data`, which must not change afterwards."""
        address = self._end
        rest = memoryview(data)
        while rest:
            room = FRAME_BYTES - self._buffered
            part, rest = rest[:room], rest[room:]
            self._buffer.append(part)
            self._buffered += len(part)
            self._end += len(part)
            if self._buffered == FRAME_BYTES:
                self.end_frame()
        return address

    def end_frame(self) -> None:
        if self._buffered:
            frame = Frame(self._end - self._buffered, self._buffered, live=self._buffered)
            self._frames.append(frame)
            self._sink(frame, b"".join(self._buffer))
            self._buffer, self._buffered = [], 0

    def seal(self, chunks: Iterable[Chunk]) -> None:
        """Make `chunks` all that the sealed trees need. Frames that only the old ones needed can then go."""
        self.end_frame()
        for frame, live in zip(self._frames, live_bytes(self._frames, *chunk_ranges(chunks)), strict=True):
            frame.live = live
        self.sealed_end = self._end

    def finish(self, addresses: Addresses, sizes: Addresses) -> Space:
        """The new space: the frames that these ranges or the sealed trees refer to."""
        self.end_frame()
        for frame, live in zip(self._frames, live_bytes(self._frames, addresses, sizes), strict=True):
            frame.live = max(live, frame.live) if frame.address < self.sealed_end else live
        return Space([frame for frame in self._frames if frame.live], self._end, self.sealed_end)

    def finish_without_parent(self) -> Space:
        """The new space, when it refers to all that was appended and to nothing else."""
        self.end_frame()
        return Space(self._frames[self._inherited :], self._end)


def _address(frame: Frame) -> int:
    return frame.address


def chunk_ranges(chunks: Iterable[Chunk]) -> tuple[Addresses, Addresses]:
    sizes = {chunk.address: chunk.size for chunk in chunks if chunk.address != HOLE}
    return np.fromiter(sizes, np.int64), np.fromiter(sizes.values(), np.int64)


def live_bytes(frames: list[Frame], addresses: Addresses, sizes: Addresses) -> list[int]:
    """How much of each frame the ranges cover. Any two ranges are equal or apart."""
    if not frames or not len(addresses):
        return [0] * len(frames)
    starts, firsts = np.unique(addresses, return_index=True)
    sizes = sizes[firsts]
    edges = np.array([(frame.address, frame.address + frame.size) for frame in frames])
    last = np.maximum(np.searchsorted(starts, edges, "right") - 1, 0)
    below = (np.cumsum(sizes) - sizes)[last] + np.minimum(np.maximum(edges - starts[last], 0), sizes[last])
    live: list[int] = (below[:, 1] - below[:, 0]).tolist()
    return live
