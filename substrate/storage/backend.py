"""Opens a cluster's records and store."""

from __future__ import annotations

import asyncio
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError

from snapshot import Repository, open_store
from substrate.errors import SetupError
from substrate.storage import version
from substrate.storage.catalog import RedisCatalog


class Backend(msgspec.Struct, frozen=True):
    redis_url: str
    store_url: str
    key: bytes
    instance_role: bool = False

    async def open(self) -> tuple[Redis, Repository]:
        redis = await connect_redis(self.redis_url)
        try:
            await version.require_usable(redis)
            store = await asyncio.to_thread(open_store, self.store_url, instance_role=self.instance_role)
            repository = await Repository.open(store, RedisCatalog(redis), self.key)
            await version.stamp(redis)
            return redis, repository
        except BaseException:
            await redis.aclose()
            raise


async def connect_redis(url: str) -> Redis:
    try:
        # A pool made from a URL never sends a command again, which our scripts rely on.
        redis = Redis.from_pool(
            BlockingConnectionPool.from_url(url, max_connections=200, socket_connect_timeout=3)
        )
    except ValueError as error:
        raise SetupError(f"the Redis URL is not valid: {error}") from None
    try:
        await redis.ping()
    except RedisError as error:
        await redis.aclose()
        parts = urlsplit(url)  # Without the password.
        raise SetupError(
            f"cannot use Redis at {parts.netloc.rpartition('@')[2] or parts.path}: {error}"
        ) from None
    return redis
