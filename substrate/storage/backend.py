"""Opens a cluster's records and store."""

from __future__ import annotations

import asyncio
import re
from typing import Any
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

from snapshot import Repository, open_store
from substrate.errors import SetupError
from substrate.storage import keys, version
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
            await redis.set(keys.VERSION, version.VERSION, nx=True)
            return redis, repository
        except BaseException:
            await redis.aclose()
            raise


class _Cancellable(AbstractConnection):
    """A Redis connection that never swallows a cancellation.

    The client sends through `asyncio.wait_for`, which can on Python 3.11. A server could then not stop.
    """

    async def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            await super().send_packed_command(*args, **kwargs)
        finally:
            if task.cancelling() > cancellations:
                await self.disconnect(nowait=True)  # Or the next command would read this one's reply.
                raise asyncio.CancelledError


async def connect_redis(url: str) -> Redis:
    # The parser would take a piece of such a password for the host or the port, and show it in an error.
    if re.match(r"rediss?://.*[/?#\[\]].*@", url):
        raise SetupError("the Redis URL is not valid: percent-encode its password, such as %2F for /")
    try:
        # A pool made from a URL never sends a command again, which our scripts rely on.
        pool = BlockingConnectionPool.from_url(url, max_connections=200, socket_connect_timeout=3)
        pool.connection_class = type("Connection", (_Cancellable, pool.connection_class), {})
        redis = Redis.from_pool(pool)
    except ValueError as error:
        raise SetupError(f"the Redis URL is not valid: {error}") from None
    try:
        await redis.ping()
    except RedisError as error:
        await redis.aclose()
        raise SetupError(f"cannot use Redis at {redis_address(url)}: {error}") from None
    return redis


def redis_address(url: str) -> str:
    """The address in a valid Redis URL, without its password, for use in messages."""
    parts = urlsplit(url)
    return parts.netloc.rpartition("@")[2] + parts.path
