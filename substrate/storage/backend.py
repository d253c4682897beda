"""Opens a cluster's records and store."""

from __future__ import annotations

import asyncio
import re
from typing import Any, cast

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection, Connection
from redis.exceptions import RedisError

from snapshot import Repository, open_store
from substrate.errors import SetupError
from substrate.storage import keys, sentinel_url, version
from substrate.storage.catalog import RedisCatalog
from substrate.storage.lost_writes import Witness
from substrate.storage.replicated import PrimaryConnection, ReplicatedRedis
from substrate.storage.sentinels import Sentinels

_POOL: dict[str, Any] = {"max_connections": 200, "socket_connect_timeout": 3}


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
    if re.match(r"(?!unix:)[\w+]+://.*[/?#\[\]].*@", url):
        raise SetupError("the Redis URL is not valid: percent-encode its password, such as %2F for /")
    try:
        redis = _through_sentinels(url) if sentinel_url.is_sentinel_url(url) else _direct(url)
    except ValueError as error:
        raise SetupError(f"the Redis URL is not valid: {error}") from None
    try:
        if isinstance(redis, ReplicatedRedis):
            await redis.sentinels.start()
        await redis.ping()
    except BaseException as error:
        await redis.aclose()
        if isinstance(error, RedisError):
            raise SetupError(f"cannot use Redis at {redis_address(url)}: {error}") from None
        raise
    return redis


def _direct(url: str) -> Redis:
    # A client that is given its pool never sends a command again, which our scripts rely on.
    pool = BlockingConnectionPool.from_url(url, **_POOL)
    pool.connection_class = type("Connection", (_Cancellable, pool.connection_class), {})
    return Redis.from_pool(pool)


def _through_sentinels(url: str) -> Redis:
    parsed = sentinel_url.parse(url)
    sentinels, options = Sentinels(parsed), _POOL | parsed.redis_options
    bases = _Cancellable, PrimaryConnection, options.pop("connection_class", Connection)
    connection = type("Connection", bases, {"sentinels": sentinels, "witness": Witness()})
    pool = BlockingConnectionPool(connection_class=connection, **options)
    redis = cast(ReplicatedRedis, ReplicatedRedis.from_pool(pool))
    redis.sentinels = sentinels
    return redis


def redis_address(url: str) -> str:
    """The address in a valid Redis URL, without its password, for use in messages."""
    return re.split("[?#]", url.partition("://")[2])[0].rpartition("@")[2]
