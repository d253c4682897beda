"""A client of the Redis that Sentinels name. A write returns once every replica in step has it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, ClassVar

from redis.asyncio import Redis
from redis.asyncio.connection import Connection
from redis.exceptions import ConnectionError, ReadOnlyError, ResponseError

from substrate.storage.lost_writes import Witness
from substrate.storage.sentinels import Sentinels

WAIT_MILLISECONDS = 1000
# Any other command counts as a write. So does each script, whose answer may rest on another client's write.
_READS = frozenset(
    "AUTH CLIENT HELLO INFO PING SCRIPT SELECT SUBSCRIBE UNSUBSCRIBE MULTI EXEC "  # noqa: SIM905
    "EXISTS GET MGET PTTL SCAN TTL TYPE HEXISTS HGET HGETALL HKEYS HLEN HMGET HSCAN SCARD SISMEMBER SMEMBERS "
    "SRANDMEMBER SSCAN XLEN XRANGE ZCARD ZRANGE ZRANGEBYLEX ZREVRANGE ZSCAN ZSCORE".split()
)


class ReplicatedRedis(Redis):
    sentinels: Sentinels

    async def aclose(self, close_connection_pool: bool | None = None) -> None:
        await self.sentinels.close()
        await super().aclose(close_connection_pool)


def lacks_replica(redis: Redis) -> bool:
    """Whether a fail-over could now lose writes, since there are replicas and none is in step."""
    view = redis.sentinels.view if isinstance(redis, ReplicatedRedis) else None
    return view is not None and view.replicas > 0 and not view.in_step


class _Write(list[bytes]):
    """Packed commands that end with the counting and the wait for replicas."""

    replies: int  # That the caller will read.


def _is_write(command: tuple[Any, ...]) -> bool:
    return str(command[0]).partition(" ")[0] not in _READS


class PrimaryConnection(Connection):
    """A subclass sets the two class variables, which a pool's connections share."""

    sentinels: ClassVar[Sentinels]
    witness: ClassVar[Witness]
    _unread = 0  # The replies that come before those to the counting.

    async def _connect(self) -> None:
        self._unread = 0
        self.host, self.port = (await self.sentinels.refresh()).primary
        await super()._connect()  # type: ignore[no-untyped-call]

    async def on_connect_check_health(self, check_health: bool = True) -> None:
        await super().on_connect_check_health(check_health)
        info = dict(re.findall(r"(\w+):(\w+)", str(await self._call("INFO", "replication"), "utf-8")))
        if info["role"] != "master":
            raise self._replaced()
        await self.witness.examine(self._call, info["master_replid"])

    async def send_command(self, *args: Any, **kwargs: Any) -> None:
        await self.send_packed_command(self.pack_commands([args]), kwargs.get("check_health", True))

    def pack_commands(self, commands: Iterable[Iterable[Any]]) -> list[bytes]:
        given = [tuple(command) for command in commands]
        if not any(map(_is_write, given)):
            return super().pack_commands(given)
        wait = "WAIT", self._needed(), WAIT_MILLISECONDS
        write = _Write(super().pack_commands([*given, *self.witness.counting, wait]))
        write.replies = len(given)
        return write

    async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        if not self._is_primary():
            await self.disconnect(nowait=True)  # Sending connects again.
        await super().send_packed_command(command, check_health)
        if isinstance(command, _Write):
            self._unread = command.replies

    async def read_response(self, *args: Any, **kwargs: Any) -> Any:
        try:
            reply = await super().read_response(*args, **kwargs)
        except ReadOnlyError:
            await self.disconnect(nowait=True)
            raise self._replaced() from None
        except ResponseError:
            await self._after_reply()
            raise
        await self._after_reply()
        return reply

    async def _after_reply(self) -> None:
        is_last, self._unread = self._unread == 1, max(self._unread - 1, 0)
        try:
            if is_last:
                await self._confirm()
            elif self.is_connected and not self._is_primary():  # A subscriber sends nothing.
                raise self._replaced()
        except BaseException:
            await self.disconnect(nowait=True)
            raise

    async def _confirm(self) -> None:
        try:
            count, _, copies = [await Connection.read_response(self) for _ in range(3)]
        except ResponseError as error:
            raise ConnectionError(f"the write could not be confirmed: {error}") from None
        if copies < self._needed():
            await self.sentinels.refresh()
        if not self._is_primary():
            raise self._replaced()
        if copies < (needed := self._needed()):
            raise ConnectionError(f"only {copies} of {needed} replicas confirmed the write")
        self.witness.acknowledge(count)

    async def _call(self, *words: Any) -> Any:
        await super().send_packed_command(self.pack_command(*words), False)
        return await super().read_response()

    def _needed(self) -> int:
        return view.in_step if (view := self.sentinels.view) else 0

    def _is_primary(self) -> bool:
        return (view := self.sentinels.view) is not None and view.primary == (self.host, self.port)

    def _replaced(self) -> ConnectionError:
        return ConnectionError(f"{self.host}:{self.port} is no longer the primary")
