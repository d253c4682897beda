"""Makes a snapshot durable and readable: registers its last pack, uploads it, then publishes it.

Small saves of one atespace that wait together share a pack.
"""

import asyncio
import itertools
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from snapshot.catalog import Publication
from snapshot.errors import StoreError
from snapshot.format.packs import PackBuilder, compress, pack_key
from snapshot.format.records import Frame, Manifest, encode_manifest
from snapshot.repository import Repository
from snapshot.threads import TRANSFER, in_thread

_SMALL = 256 << 10
_SAVES_PER_PACK = 16
# Shared packs in flight for one atespace. Saves gather meanwhile, and only a full pack adds one.
_UPLOADERS = 4
# A PUT costs as much CPU as several saves. So if saves have lately overlapped and CPU is short, a pack waits
# for as long as each pause brings another save.
_LATELY_SECONDS, _PAUSE_SECONDS, _MOST_PAUSES = 0.5, 0.03, 5
_MANY_WAITING = 3  # More than a worker's periodic saves, which would only take longer for waiting.

Unplaced = list[tuple[Frame, bytes]]  # frames with their compressed bytes


class Refused(StoreError):
    """The catalog no longer holds something that the snapshot needs."""


@dataclass
class Draft:
    """A snapshot of which only the last frames and the manifest are not yet stored."""

    manifest: Manifest
    tail: Unplaced
    sources: Sequence[str]
    uploaded_bytes: int

    @property
    def is_small(self) -> bool:
        tail_bytes = sum(len(compressed) for _, compressed in self.tail)
        frames = len(list(self.manifest.frames()))
        return tail_bytes + len(self.manifest.meta) + 256 * frames <= _SMALL


@dataclass
class _Queue:
    waiting: deque[tuple[Draft, asyncio.Future[bool]]] = field(default_factory=deque)
    uploaders: int = 0


class Publisher:
    def __init__(self, repository: Repository, is_short_of_cpu: Callable[[], bool]) -> None:
        self._repository, self._is_short_of_cpu = repository, is_short_of_cpu
        self._crowded_until = 0.0
        self._writer = secrets.token_bytes(8)
        self._serials = itertools.count(1)
        self._acknowledged = 0
        self._queues: dict[str, _Queue] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def new_pack(self) -> PackBuilder:
        return PackBuilder(self._repository.keys, self._writer + next(self._serials).to_bytes(4, "big"))

    async def upload(self, pack: PackBuilder, snapshots: Sequence[str]) -> None:
        store, catalog = self._repository.store, self._repository.catalog
        await catalog.register(self._repository.binding, pack.name, pack.size, snapshots, self._acknowledged)
        self._acknowledged = max(self._acknowledged, int.from_bytes(pack.name[8:], "big"))
        await in_thread(TRANSFER, lambda: store.put(pack_key(pack.name), pack.finish()))

    async def publish(self, atespace: str, draft: Draft) -> None:
        if draft.is_small:
            accepted = await self._enqueue(atespace, draft)
        else:
            pack = self.new_pack()
            publication = await in_thread(TRANSFER, _add_manifest, pack, draft)
            (accepted,) = await self._upload_and_publish(pack, [publication])
        if not accepted:
            raise Refused(f"snapshot {draft.manifest.snapshot} was given up, or its id was used before")

    def _enqueue(self, atespace: str, draft: Draft) -> asyncio.Future[bool]:
        queue = self._queues.setdefault(atespace, _Queue())
        accepted: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        queue.waiting.append((draft, accepted))
        if queue.uploaders and len(queue.waiting) >= _MANY_WAITING:
            self._crowded_until = time.monotonic() + _LATELY_SECONDS
        if not queue.uploaders or (queue.uploaders < _UPLOADERS and len(queue.waiting) >= _SAVES_PER_PACK):
            queue.uploaders += 1
            task = asyncio.create_task(self._drain(atespace, queue))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return accepted

    async def _drain(self, atespace: str, queue: _Queue) -> None:
        while queue.waiting:
            await self._wait_for_more(queue)
            if not queue.waiting:  # Another uploader took them.
                break
            batch = [queue.waiting.popleft() for _ in range(min(len(queue.waiting), _SAVES_PER_PACK))]
            try:
                pack = self.new_pack()
                publications = [_add_manifest(pack, draft) for draft, _ in batch]
                verdicts = await self._upload_and_publish(pack, publications)
            except Exception as error:
                for _, accepted in batch:
                    if not accepted.done():
                        accepted.set_exception(error)
            else:
                for (_, accepted), verdict in zip(batch, verdicts, strict=True):
                    if not accepted.done():
                        accepted.set_result(verdict)
        queue.uploaders -= 1
        if not queue.uploaders:
            del self._queues[atespace]

    async def _wait_for_more(self, queue: _Queue) -> None:
        if time.monotonic() > self._crowded_until or not self._is_short_of_cpu():
            return
        known = 0
        for _ in range(_MOST_PAUSES):
            if not known < len(queue.waiting) < _SAVES_PER_PACK:
                return
            known = len(queue.waiting)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _upload_and_publish(self, pack: PackBuilder, publications: list[Publication]) -> list[bool]:
        await self.upload(pack, [publication.snapshot for publication in publications])
        return await self._repository.catalog.publish(publications)


def place(pack: PackBuilder, frames: Unplaced) -> None:
    for frame, compressed in frames:
        frame.pack, frame.offset, frame.length = pack.add(compressed)


def _add_manifest(pack: PackBuilder, draft: Draft) -> Publication:
    start = pack.size
    place(pack, draft.tail)
    manifest = draft.manifest
    used = Counter[bytes]()
    for frame in manifest.frames():
        used[frame.pack] += frame.length
    manifest.written = {name: manifest.written.get(name, size) for name, size in used.items()}
    location = pack.add(compress(encode_manifest(manifest)))
    used[pack.name] += location.length
    draft.uploaded_bytes += pack.size - start
    return Publication(manifest.snapshot, location, used, draft.sources)
