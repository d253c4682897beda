"""Finds the images that the records name.

It searches their bytes for digests, so that no new field can be forgotten. A false match only keeps garbage.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from redis.asyncio import Redis

from scheduler.records.scripts import KEY
from substrate.storage import keys
from substrate.storage.moment import Moment, pages

# Actors' specs, which their snapshots and checkpoints are restored under; templates; and names.
RECORDS = (KEY["blobs"], keys.TABLES["template"], keys.TABLES["image"])
STEPS = keys.TABLES["build-step"]
# Protobuf and MessagePack both write the length, 64, just before the text.
_DIGEST = re.compile(rb"\x40([0-9a-f]{64})")


async def named_in(redis: Redis, hashes: Iterable[str]) -> set[str]:
    """The digests in these hashes. One that moves between records meanwhile may be missed."""
    found: set[str] = set()
    for key in hashes:
        async for page in pages(redis.hscan, key):
            found |= _digests(page.values())
    return found


async def named_now(redis: Redis) -> set[str]:
    """The digests that the records and the cached build steps name at one moment, and perhaps later ones."""
    async with Moment.now(redis) as moment:
        return await named_at(redis, moment, (*RECORDS, STEPS))


async def named_at(redis: Redis, moment: Moment, hashes: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for key in hashes:
        found |= await named_in(redis, [key])
        async for changes in moment.changed(key):
            found |= _digests(change.old or b"" for change in changes)
    await moment.require_whole()
    return found


def _digests(records: Iterable[bytes]) -> set[str]:
    return {digest.decode() for record in records for digest in _DIGEST.findall(record)}
