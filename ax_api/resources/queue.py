"""The controllers' shared work: a Redis stream read by a consumer group, locks, and retries.

Each controller renews one lease. Its locks and its unacknowledged entries last as long as that does.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from redis.asyncio import Redis

from ax_api.resources.records import Key
from substrate.storage import keys
from substrate.storage.moment import logged_script

GROUP = "controllers"
LEASE_SECONDS = 8.0

_KEYS = [
    keys.API_WORK,
    keys.API_CONTROLLERS,
    keys.API_LOCKS,
    keys.API_LATER,
    keys.API_ATTEMPTS,
    keys.API_TIMERS,
]

_PRELUDE = f"""
local work, leases, locks, later, attempts, timers = unpack(KEYS)
local group, me = '{GROUP}', ARGV[1]
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local function alive(controller)
  return controller and tonumber(redis.call('ZSCORE', leases, controller) or 0) > now
end
local function unlock(key)
  if redis.call('HGET', locks, key) == me then redis.call('HDEL', locks, key) end
end
"""
_ADD_TIMERS = "for i = 2, #ARGV, 2 do redis.call('ZADD', timers, 'NX', ARGV[i], ARGV[i + 1]) end"
_RENEW = """
redis.pcall('XGROUP', 'CREATE', work, group, '0', 'MKSTREAM')
redis.call('ZADD', leases, now + ARGV[2], me)
redis.call('ZREMRANGEBYSCORE', leases, '-inf', now)
for _, consumer in ipairs(redis.call('XINFO', 'CONSUMERS', work, group)) do
  local name = consumer[2]
  if not alive(name) then
    for _, pending in ipairs(redis.call('XPENDING', work, group, '-', '+', 1000000, name)) do
      for _, entry in ipairs(redis.call('XRANGE', work, pending[1], pending[1])) do
        redis.call('XADD', work, '*', unpack(entry[2]))
        redis.call('XDEL', work, entry[1])
      end
    end
    redis.call('XGROUP', 'DELCONSUMER', work, group, name)
  end
end
"""
_RELEASE_DUE = """
for _, waiting in ipairs({later, timers}) do
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', waiting, '-inf', now, 'LIMIT', 0, 1000)) do
    redis.call('ZREM', waiting, key)
    redis.call('XADD', work, '*', 'key', key)
  end
end
"""
_LOCK = """
local holder = redis.call('HGET', locks, ARGV[2])
if holder ~= me and alive(holder) then return 0 end
redis.call('HSET', locks, ARGV[2], me)
return 1
"""
_FINISH = """
local key, first, longest = ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
if longest > 0 then
  local failures = redis.call('HINCRBY', attempts, key, 1)
  redis.call('ZADD', later, 'LT', now + math.min(first * 2 ^ math.min(failures - 1, 20), longest), key)
else
  redis.call('HDEL', attempts, key)
end
if ARGV[5] == 'inf' then
  redis.call('ZREM', timers, key)
elseif ARGV[5] ~= '' then
  redis.call('ZADD', timers, now + ARGV[5], key)
end
for index = 6, #ARGV do
  redis.call('XACK', work, group, ARGV[index])
  redis.call('XDEL', work, ARGV[index])
end
unlock(key)
"""


class WorkQueue:
    def __init__(self, redis: Redis, lease: float = LEASE_SECONDS) -> None:
        self._redis: Any = redis
        self._name = uuid.uuid4().hex
        self._lease = lease
        self._scripts: dict[str, Any] = {}

    async def renew(self) -> None:
        """Extend this controller's lease, and take back the entries of those whose lease ran out."""
        await self._run(_RENEW, self._lease)

    async def leave(self) -> None:
        await self._redis.zrem(keys.API_CONTROLLERS, self._name)

    async def add(self, items: Iterable[Key]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for key in items:
            pipeline.xadd(keys.API_WORK, {"key": str(key)})
        await pipeline.execute()

    async def add_later(self, key: Key, delay: float) -> None:
        await self._run("redis.call('ZADD', later, 'LT', now + ARGV[3], ARGV[2])", str(key), delay)

    async def add_unless_backing_off(self, key: Key, delay: float) -> None:
        """Queue it now; or, if its last attempt asked for a retry, within `delay` at the latest."""
        if await self._redis.hexists(keys.API_ATTEMPTS, str(key)):
            await self.add_later(key, delay)
        else:
            await self.add([key])

    async def add_missing_timers(self, times: Mapping[Key, float]) -> None:
        """Give each key that has no timer one for this Unix time."""
        if times:
            await self._run(_ADD_TIMERS, *(word for key, at in times.items() for word in (at, str(key))))

    async def release_due(self) -> None:
        await self._run(_RELEASE_DUE)

    async def take(self, *, unfinished: bool = False) -> list[tuple[bytes, Key]]:
        """New entries, after at most a second; or all that this controller was given and has not finished."""
        start, count = ("0", None) if unfinished else (">", 256)
        reply = await self._redis.xreadgroup(
            GROUP, self._name, {keys.API_WORK: start}, count=count, block=1000
        )
        return [
            (entry, Key.parse(fields[b"key"])) for _, entries in reply for entry, fields in entries if fields
        ]

    async def finish(
        self,
        key: Key,
        entries: Sequence[bytes],
        retry: tuple[float, float] = (0, 0),
        timer: float | None = None,
    ) -> None:
        """Acknowledge and unlock. `retry` is the first and the longest delay of a back-off that doubles.

        `timer` replaces the key's one timer, which queues it after that many seconds, if that is finite.
        """
        await self._run(_FINISH, str(key), *retry, "" if timer is None else timer, *entries)

    async def lock(self, key: Key) -> bool:
        return bool(await self._run(_LOCK, str(key)))

    async def unlock(self, key: Key) -> None:
        await self._run("unlock(ARGV[2])", str(key))

    async def is_locked(self, key: Key) -> bool:
        return bool(await self._run("return alive(redis.call('HGET', locks, ARGV[2]))", str(key)))

    async def _run(self, script: str, *arguments: str | bytes | float) -> object:
        if script not in self._scripts:
            self._scripts[script] = logged_script(self._redis, _PRELUDE + script)
        return await self._scripts[script](_KEYS, [self._name, *arguments])
