"""Finds the images that the records name.

It searches their bytes for digests, so that no new field can be forgotten. A false match only keeps garbage.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable
from typing import Any

from redis.asyncio import Redis

from scheduler.records.scripts import KEY
from substrate.errors import Unavailable
from substrate.storage import keys

# Actors' specs, which their snapshots and checkpoints are restored under; templates; and names.
RECORDS = (KEY["blobs"], keys.TABLES["template"], keys.TABLES["image"])
STEPS = keys.TABLES["build-step"]
_COPY_SECONDS = 3600
# Protobuf and MessagePack both write the length, 64, just before the text.
_DIGEST = re.compile(rb"\x40([0-9a-f]{64})")


async def named_in(redis: Redis, hashes: Iterable[str]) -> set[str]:
    """The digests in these hashes. One that moves between records meanwhile may be missed."""
    found: set[str] = set()
    for key in hashes:
        async for _, record in redis.hscan_iter(key, count=200):
            found.update(digest.decode() for digest in _DIGEST.findall(record))
    return found


async def named_now(redis: Any) -> set[str]:
    """The digests that the records and the cached build steps name at one moment."""
    prefix = keys.backup_copy_prefix(f"images-{secrets.token_hex(4)}")
    copies = {key: prefix + key for key in (*RECORDS, STEPS)}
    transaction = redis.pipeline()
    for key, copy in copies.items():
        transaction.copy(key, copy).expire(copy, _COPY_SECONDS)
    try:
        made = sum((await transaction.execute())[::2])
        return await named_in_copies(redis, list(copies.values()), made)
    finally:
        await redis.unlink(*copies.values())


async def named_in_copies(redis: Redis, copies: list[str], made: int) -> set[str]:
    """As `named_in`, for copies that expire. `made` of them existed at first."""
    found = await named_in(redis, copies)
    if await redis.exists(*copies) != made:
        raise Unavailable("Redis lost the copy of the records before all of it was read; try again")
    return found
