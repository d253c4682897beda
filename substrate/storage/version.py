"""The version of the records in Redis as a whole. Raise it when an older release must not touch them."""

from __future__ import annotations

from redis.asyncio import Redis

from substrate.errors import Incompatible, SetupError
from substrate.storage import keys

VERSION = 1
RESTORING = b"restoring"  # In place of the version, until a restore is complete.


async def require_usable(redis: Redis) -> None:
    found = await redis.get(keys.VERSION)
    if found == RESTORING:
        raise SetupError("Redis holds a restore that has not finished: run `ax restore` again")
    require_known(int(found or 0))


def require_known(found: int) -> None:
    if found > VERSION:
        raise Incompatible(
            f"the records have version {found}, and this release reads up to {VERSION}: upgrade"
        )
