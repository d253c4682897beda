"""The snapshot catalog in Redis. Calls that wait together go in one run of its script."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.exceptions import RedisError

from snapshot import CatalogState, Location, NewerFormat, Publication, StoreError, WrongCatalog
from substrate.storage import keys
from substrate.storage.moment import logged_script
from substrate.system.background import Background

_VERSION = 1
_KEYS = [
    keys.STORE_STATE,
    keys.STORE_WRITERS,
    keys.STORE_SNAPSHOTS,
    keys.STORE_PACKS,
    keys.STORE_CONDEMNED,
    keys.STORE_SPARSE,
]
# Redis serves nobody else during a call, so each is kept to about a millisecond.
_FORGOTTEN_AT_ONCE, _PACKS_AT_ONCE = 40, 200
_CALLS_AT_ONCE = 32

# Pack names are hex in calls, and binary elsewhere. Records are MessagePack, with sizes in 256-byte units:
#   snapshots: id -> {the manifest's offset, its length (0 until published), pack, size used, pack, ...},
#              with the manifest's pack first
#   packs:     name -> {size, sum of the sizes used, number of users, the ids of up to 32 of them...}
#   writers:   id -> the highest serial number registered
#   condemned: names by time; sparse: names of half-dead packs by time
_SCRIPT = """
local state, writers, snapshots, packs, condemned, sparse = unpack(KEYS)
local version = tonumber(redis.call('HGET', state, 'version') or ARGV[1])
if version > tonumber(ARGV[1]) then return version end

local function binary(name)
  return struct.pack('>I4I4I4', tonumber(name:sub(1, 8), 16), tonumber(name:sub(9, 16), 16),
    tonumber(name:sub(17, 24), 16))
end
local function units(bytes) return math.ceil(bytes / 256) end
local function now()
  local time = redis.call('TIME')
  return time[1] + time[2] / 1e6
end
local function load(key, field)
  local record = redis.call('HGET', key, field)
  return record and cmsgpack.unpack(record)
end
local function is_sparse(record) return record[2] * 2 <= record[1] and record[3] == #record - 3 end
local function is_worth_queueing(record) return is_sparse(record) and record[1] - record[2] >= 16 end

local function store_pack(pack, record)
  if record[3] == 0 then
    redis.call('HDEL', packs, pack)
    redis.call('ZREM', sparse, pack)
    redis.call('ZADD', condemned, now(), pack)
    return
  end
  redis.call('HSET', packs, pack, cmsgpack.pack(record))
  if is_worth_queueing(record) then redis.call('ZADD', sparse, now(), pack) end
end
local function join(record, id, used)
  record[2], record[3] = record[2] + used, record[3] + 1
  if #record < 35 then record[#record + 1] = id end
end
local function leave(pack, id, used)
  local record = load(packs, pack)
  if not record then return end
  record[2], record[3] = record[2] - used, record[3] - 1
  for i = 4, #record do
    if record[i] == id then table.remove(record, i) break end
  end
  store_pack(pack, record)
end
local function uses(snapshot)
  local used = {}
  for i = 3, #snapshot, 2 do used[snapshot[i]] = snapshot[i + 1] end
  return used
end
local function last_serial(pack) return tonumber(redis.call('HGET', writers, pack:sub(1, 8)) or 0) end
local function serial(pack) return (struct.unpack('>I4', pack, 9)) end
local function hear_of(pack)
  if serial(pack) > last_serial(pack) then redis.call('HSET', writers, pack:sub(1, 8), serial(pack)) end
end
local function having(names, test)
  local found = {}
  for _, name in ipairs(names) do
    if test(binary(name)) then found[#found + 1] = binary(name) end
  end
  return found
end

local calls = {}

function calls.state()
  local fields = redis.call('HMGET', state, 'binding', 'registrations', 'outdated')
  return {fields[1] or '', tonumber(fields[2] or 0), fields[3] and 1 or 0}
end

function calls.bind(binding)
  redis.call('HSETNX', state, 'version', ARGV[1])
  redis.call('HSETNX', state, 'binding', binding)
  return redis.call('HGET', state, 'binding')
end

function calls.register(binding, name, size, ids, acknowledged)
  if redis.call('HGET', state, 'binding') ~= binding then return 0 end
  local pack = binary(name)
  if last_serial(pack) < acknowledged then calls.mark_outdated() end
  if redis.call('HEXISTS', packs, pack) == 1 or redis.call('ZSCORE', condemned, pack) then return 1 end
  hear_of(pack)
  redis.call('HINCRBY', state, 'registrations', 1)
  if is_logging then redis.pcall('HINCRBY', undo, 'registrations', 1) end
  local record = {units(size), 0, 0}
  for _, id in ipairs(ids) do
    local snapshot = load(snapshots, id) or {0, 0}
    if snapshot[2] == 0 and not uses(snapshot)[pack] then
      snapshot[#snapshot + 1] = pack
      snapshot[#snapshot + 1] = record[1]
      redis.call('HSET', snapshots, id, cmsgpack.pack(snapshot))
      join(record, id, record[1])
    end
  end
  store_pack(pack, record)
  return 1
end

local function publish(id, name, offset, length, sizes, sources)
  local snapshot, home = load(snapshots, id), binary(name)
  if not snapshot then return 0 end
  if snapshot[2] > 0 then return (snapshot[3] == home and snapshot[1] == offset) and 1 or 0 end
  local registered = uses(snapshot)
  if not registered[home] then return 0 end
  for _, source in ipairs(sources) do
    local record = load(snapshots, source)
    if not record or record[2] == 0 then return 0 end
  end
  local records, published = {}, {offset, length, home, units(sizes[name])}
  for other, size in pairs(sizes) do
    local pack = binary(other)
    records[pack] = load(packs, pack)
    if not records[pack] then return 0 end
    if pack ~= home then
      published[#published + 1] = pack
      published[#published + 1] = units(size)
    end
  end
  for pack, used in pairs(uses(published)) do
    local record = records[pack]
    if registered[pack] then record[2] = record[2] - registered[pack] + used else join(record, id, used) end
    store_pack(pack, record)
  end
  for pack, used in pairs(registered) do
    if not records[pack] then leave(pack, id, used) end
  end
  redis.call('HSET', snapshots, id, cmsgpack.pack(published))
  return 1
end

function calls.publish(publications)
  local verdicts = {}
  for i, publication in ipairs(publications) do verdicts[i] = publish(unpack(publication)) end
  return verdicts
end

function calls.locate(id)
  local snapshot = load(snapshots, id)
  if not snapshot or snapshot[2] == 0 then return {} end
  return {snapshot[3], snapshot[1], snapshot[2]}
end

function calls.forget(ids)
  for _, id in ipairs(ids) do
    for pack, used in pairs(uses(load(snapshots, id) or {})) do leave(pack, id, used) end
    redis.call('HDEL', snapshots, id)
  end
end

function calls.snapshots(cursor)
  local page, ids = redis.call('HSCAN', snapshots, cursor, 'COUNT', 200), {}
  for i = 1, #page[2], 2 do ids[#ids + 1] = page[2][i] end
  return {page[1], ids}
end

function calls.condemned(age, limit)
  return redis.call('ZRANGEBYSCORE', condemned, '-inf', now() - age, 'LIMIT', 0, limit)
end

function calls.deleted(names)
  for _, name in ipairs(names) do redis.call('ZREM', condemned, binary(name)) end
end

-- Returns {} when the queue is empty, and {''} for a pack that is not worth the work.
function calls.take_sparse(age, dead_bytes)
  local pack = redis.call('ZRANGEBYSCORE', sparse, '-inf', now() - age, 'LIMIT', 0, 1)[1]
  if not pack then return {} end
  redis.call('ZREM', sparse, pack)
  local record = load(packs, pack)
  if not record or not is_sparse(record) or record[1] - record[2] < units(dead_bytes) then return {''} end
  return {pack, unpack(record, 4)}
end

function calls.queue_sparse(cursor)
  local page = redis.call('HSCAN', packs, cursor, 'COUNT', 200)
  for i = 1, #page[2], 2 do
    local record = cmsgpack.unpack(page[2][i + 1])
    if is_worth_queueing(record) then redis.call('ZADD', sparse, 'NX', now(), page[2][i]) end
  end
  return page[1]
end

function calls.resize(name, size)
  local record = load(packs, binary(name))
  if not record then return 0 end
  record[1] = units(size)
  redis.call('HSET', packs, binary(name), cmsgpack.pack(record))
  return 1
end

function calls.unrecorded(names)
  return having(names, function(pack)
    return redis.call('HEXISTS', packs, pack) == 0 and not redis.call('ZSCORE', condemned, pack)
  end)
end

function calls.unheard_of(names)
  return having(names, function(pack) return serial(pack) > last_serial(pack) end)
end

function calls.mark_outdated() redis.call('HSET', state, 'outdated', 1) end

function calls.adopt(names)
  for _, name in ipairs(names) do hear_of(binary(name)) end
  redis.call('HDEL', state, 'outdated')
end

local replies = {}
for i, call in ipairs(cjson.decode(ARGV[2])) do replies[i] = calls[call[1]](unpack(call[2])) or 0 end
return replies
"""


class RedisCatalog:
    """Which snapshots use which packs of the store, kept in Redis. Implements `snapshot.Catalog`."""

    def __init__(self, redis: Redis) -> None:
        self._script = logged_script(redis, _SCRIPT)
        self._waiting: list[tuple[msgspec.Raw, asyncio.Future[Any]]] = []
        self._background = Background()
        self._sender: asyncio.Task[None] | None = None

    async def state(self) -> CatalogState:
        binding, registrations, outdated = await self._call("state")
        return CatalogState(binding.decode() or None, registrations, bool(outdated))

    async def bind(self, binding: str) -> str:
        return str(await self._call("bind", binding), "utf-8")

    async def register(
        self, binding: str, pack: bytes, size: int, snapshots: Sequence[str], acknowledged: int
    ) -> None:
        if not await self._call("register", binding, pack.hex(), size, snapshots, acknowledged):
            raise WrongCatalog("Redis has lost this store's records, or holds those of another store")

    async def publish(self, publications: Sequence[Publication]) -> list[bool]:
        rows = [
            (name, home.hex(), offset, length, {pack.hex(): size for pack, size in packs.items()}, sources)
            for name, (home, offset, length), packs, sources in publications
        ]
        return [bool(verdict) for verdict in await self._call("publish", rows)]

    async def locate(self, snapshot: str) -> Location | None:
        found = await self._call("locate", snapshot)
        return Location(*found) if found else None

    async def forget(self, snapshots: Sequence[str]) -> None:
        for start in range(0, len(snapshots), _FORGOTTEN_AT_ONCE):
            await self._call("forget", snapshots[start : start + _FORGOTTEN_AT_ONCE])

    async def snapshots(self) -> AsyncIterator[Sequence[str]]:
        cursor = None
        while cursor != "0":
            position, ids = await self._call("snapshots", cursor or "0")
            cursor = position.decode()
            if ids:
                yield [snapshot.decode() for snapshot in ids]

    async def condemned(self, age: float, limit: int) -> list[bytes]:
        return list(await self._call("condemned", age, limit))

    async def deleted(self, packs: Sequence[bytes]) -> None:
        await self._call_for_packs("deleted", packs)

    async def take_sparse(self, age: float, dead_bytes: int) -> tuple[bytes, list[str]] | None:
        while found := await self._call("take_sparse", age, dead_bytes):
            if found[0]:
                return found[0], [user.decode() for user in found[1:]]
        return None

    async def queue_sparse(self) -> None:
        cursor = None
        while cursor != "0":
            cursor = (await self._call("queue_sparse", cursor or "0")).decode()

    async def resize(self, pack: bytes, size: int) -> bool:
        return bool(await self._call("resize", pack.hex(), size))

    async def unrecorded(self, packs: Sequence[bytes]) -> list[bytes]:
        return await self._call_for_packs("unrecorded", packs)

    async def unheard_of(self, packs: Sequence[bytes]) -> list[bytes]:
        return await self._call_for_packs("unheard_of", packs)

    async def mark_outdated(self) -> None:
        await self._call("mark_outdated")

    async def adopt(self, packs: Sequence[bytes]) -> None:
        await self._call_for_packs("adopt", packs)

    async def _call_for_packs(self, name: str, packs: Sequence[bytes]) -> list[bytes]:
        found: list[bytes] = []
        for start in range(0, len(packs) or 1, _PACKS_AT_ONCE):
            found += (
                await self._call(name, [pack.hex() for pack in packs[start : start + _PACKS_AT_ONCE]]) or ()
            )
        return found

    def _call(self, name: str, *arguments: object) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((msgspec.Raw(msgspec.json.encode((name, arguments))), reply))
        if self._sender is None or self._sender.done():
            self._sender = self._background.start(self._send_waiting())
        return reply

    async def _send_waiting(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting[:_CALLS_AT_ONCE], self._waiting[_CALLS_AT_ONCE:]
            try:
                calls = msgspec.json.encode([call for call, _ in batch])
                results = await self._script(_KEYS, (_VERSION, calls))
            except (RedisError, OSError) as error:
                results = [StoreError(f"cannot use the snapshot records in Redis: {error}") for _ in batch]
            except Exception as error:
                results = [error] * len(batch)
            if isinstance(results, int):  # The script found this version, and ran no call.
                newer = "a later release wrote the snapshot records in Redis; upgrade"
                results = [NewerFormat(newer) for _ in batch]
            for (_, reply), result in zip(batch, results, strict=True):
                if reply.done():
                    continue
                if isinstance(result, Exception):
                    reply.set_exception(result)
                else:
                    reply.set_result(result)
