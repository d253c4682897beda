"""Finds missing and altered objects, and the snapshots that need them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from snapshot.errors import Corrupt, NewerFormat
from snapshot.format.packs import pack_key
from snapshot.format.records import Frame
from snapshot.repository import Repository
from snapshot.threads import TRANSFER, for_each, in_thread
from snapshot.transfer.reader import Reader

_REMEMBERED = 200_000  # frames found good, so that what forks share is read once


@dataclass(frozen=True, order=True)
class Damage:
    snapshot: str
    object: str
    problem: str


async def check(repository: Repository, snapshots: Sequence[str], *, read_data: bool) -> list[Damage]:
    """Read each manifest and the end of each pack, or with `read_data` everything that they need."""
    good: set[tuple[bytes, int]] = set()
    damage = []

    def read(reader: Reader, frames: list[Frame]) -> None:
        if len(good) > _REMEMBERED:
            good.clear()
        if unread := [frame for frame in frames if (frame.pack, frame.offset) not in good]:
            for frame, _ in zip(unread, reader.frames(unread), strict=True):
                good.add((frame.pack, frame.offset))

    async def check_one(snapshot: str) -> None:
        location = await repository.catalog.locate(snapshot)
        if location is None:
            damage.append(Damage(snapshot, "", "the records have no such snapshot"))
            return
        reader = Reader(repository)
        try:
            manifest = await reader.manifest(snapshot, location, read_ahead=False)
        except (Corrupt, NewerFormat) as error:
            problem = error.problem if isinstance(error, Corrupt) else str(error)
            damage.append(Damage(snapshot, pack_key(location.pack), problem))
            return
        by_pack = defaultdict(list)
        for frame in sorted(manifest.frames(), key=lambda frame: frame.offset):
            by_pack[frame.pack].append(frame)
        for pack, frames in by_pack.items():
            try:
                # A pack's last frame shows that the object is there and is not cut off.
                await in_thread(TRANSFER, read, reader, frames if read_data else frames[-1:])
            except Corrupt as error:
                damage.append(Damage(snapshot, pack_key(pack), error.problem))

    await for_each(dict.fromkeys(snapshots), check_one)
    return sorted(damage)
