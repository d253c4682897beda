"""The ledger's records in Redis."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import or_
from typing import Any

import msgspec
from msgspec.structs import astuple
from redis.asyncio import Redis

from substrate.errors import Incompatible
from substrate.storage import keys
from substrate.storage.moment import LoggedKey, logged_script

VERSION = 1
_REPORT = "report:"

# A deposed leader's late write would undo the charges of the next one.
_WRITE = """
local usage, accounts, members, calls, state, atespaces, totals = unpack(KEYS)
if redis.call('HGET', state, 'writer') ~= ARGV[1] then return 0 end
local hashes = {record = usage, spent = accounts, call = calls, atespace = atespaces, total = totals}
hashes.state = state
for i = 2, #ARGV, 3 do
  local change, name, value = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if change == 'leave' then redis.call('ZREM', members, name)
  elseif change == 'join' then redis.call('ZADD', members, 0, name)
  elseif change == 'vacate' then
    if redis.call('ZLEXCOUNT', members, '[' .. name .. '\\0', '(' .. name .. '\\1') == 0 then
      redis.call('HDEL', accounts, name)
    end
  elseif value == '' then redis.call('HDEL', hashes[change], name)
  else redis.call('HSET', hashes[change], name, value) end
end
return 1
"""


class Refusal(msgspec.Struct, array_like=True):
    count: int
    reason: str
    rule: str


class Record(msgspec.Struct, array_like=True):
    """What one actor has used. Stored by position: add fields only at the end, with defaults."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    account: str = ""
    refusals: dict[str, Refusal] = {}  # The latest comes last.
    cut_calls: int = 0
    last_cut: str = ""  # Why, until a later call is answered.
    failed_calls: int = 0
    last_failure: str = ""  # The same.
    over_budget: bool = False
    shared: tuple[str, ...] = ()  # The accounts that it is charged to besides `account`.

    @property
    def accounts(self) -> tuple[str, ...]:
        return (self.account, *self.shared) if self.account else ()


class OpenCall(msgspec.Struct, array_like=True):
    """A model call that may have been sent, as it will be charged if the process that makes it dies."""

    actor: str
    account: str
    model: str
    prompt_estimate: int
    reserved: int
    shared: tuple[str, ...] = ()
    total: str = ""
    owner: str = ""  # The proxy's process. Empty if the leader makes the call itself.

    @property
    def accounts(self) -> tuple[str, ...]:
        return (self.account, *self.shared)


class Batch(msgspec.Struct):
    """Changes that are stored together. None deletes."""

    records: dict[str, Record | None] = {}
    left: set[tuple[str, str]] = set()  # Account and actor.
    spent: dict[str, int] = {}
    vacated: set[str] = set()  # Accounts to delete if they have no member.
    calls: dict[str, OpenCall | None] = {}
    totals: dict[str, tuple[int, int, int]] = {}
    reports: dict[str, int | None] = {}

    def then(self, later: Batch) -> Batch:
        return Batch(*map(or_, astuple(self), astuple(later)))


class UsageStore:
    def __init__(self, redis: Redis) -> None:
        self.indexed = False  # Whether keys.TOKEN_MEMBERS is complete. The first release did not write it.
        self.cursor = 0
        self.reports: dict[str, int] = {}  # The number of each proxy's last report.
        self._redis: Any = redis
        self._writer = secrets.token_hex(8)
        self._write = logged_script(redis, _WRITE)
        self._state, self._index = LoggedKey(redis, keys.USAGE_STATE), LoggedKey(redis, keys.TOKEN_MEMBERS)

    async def take_over(self) -> dict[str, OpenCall]:
        """Fence off earlier leaders, and return the calls that they left open."""
        batch = self._redis.pipeline(transaction=True)
        batch.hset(keys.USAGE_STATE, "writer", self._writer).hgetall(keys.USAGE_STATE)
        _, found, sample, calls = await batch.hrandfield(keys.USAGE).hgetall(keys.MODEL_CALLS).execute()
        state = {name.decode(): value for name, value in found.items()}
        self.indexed, self.cursor = "indexed" in state, int(state.get("cursor", 0))
        self.reports = {
            name.removeprefix(_REPORT): int(n) for name, n in state.items() if name.startswith(_REPORT)
        }
        if sample:  # Refuse a later release's records now, and not at each call.
            await self.records([sample.decode()])
        else:
            await self.mark_indexed()
        return {id.decode(): msgspec.msgpack.decode(call, type=OpenCall) for id, call in calls.items()}

    async def records(self, actors: Sequence[str]) -> list[Record | None]:
        return [_decode(stored) if stored else None for stored in await self._redis.hmget(keys.USAGE, actors)]

    async def spent(self, account: str) -> int:
        key = keys.ATESPACE_TOKENS if is_lasting(account) else keys.TOKEN_ACCOUNTS
        return int(await self._redis.hget(key, account) or 0)

    async def page(self, cursor: int, size: int) -> tuple[int, dict[str, Record]]:
        """Some records, and the cursor of the next page, which is 0 after the last."""
        cursor, found = await self._redis.hscan(keys.USAGE, cursor, count=size)
        return cursor, {actor.decode(): _decode(stored) for actor, stored in found.items()}

    async def index(self, records: Mapping[str, Record]) -> None:
        await self._index.write_pairs("ZADD", ((0, member) for member in _members(records)))

    async def mark_indexed(self) -> None:
        # Through the script, or a backup might have this mark with only a part of the index.
        await self._apply([("state", "indexed", 1)])
        self.indexed = True

    async def move_cursor(self, cursor: int) -> None:
        await self._state.write("HSET", "cursor", cursor)
        self.cursor = cursor

    async def write(self, batch: Batch) -> bool:
        """Store the batch atomically. False if another leader has taken over."""
        encode = msgspec.msgpack.encode
        changes: list[tuple[str, str, bytes | int]] = [
            *(("record", id, _encode(record)) for id, record in batch.records.items()),
            *(("call", id, encode(call) if call else b"") for id, call in batch.calls.items()),
            *(("atespace" if is_lasting(name) else "spent", name, n) for name, n in batch.spent.items()),
            *(("total", name, encode(counts)) for name, counts in batch.totals.items()),
            *(("state", _REPORT + owner, number or b"") for owner, number in batch.reports.items()),
            *(("leave", _member(*pair), b"") for pair in batch.left),
            *(("join", member, b"") for member in _members(batch.records)),
            *(("vacate", account, b"") for account in batch.vacated),
        ]
        return await self._apply(changes)

    async def _apply(self, changes: Sequence[tuple[str, str, bytes | int]]) -> bool:
        used = [keys.USAGE, keys.TOKEN_ACCOUNTS, keys.TOKEN_MEMBERS, keys.MODEL_CALLS, keys.USAGE_STATE]
        used += [keys.ATESPACE_TOKENS, keys.TOKEN_TOTALS]
        return bool(await self._write(used, [self._writer, *chain.from_iterable(changes)]))


def is_lasting(account: str) -> bool:
    """Whether it is an atespace's account, which has no members and is never deleted."""
    return account.endswith("/")


def _member(account: str, actor: str) -> str:
    return f"{account}\0{actor}"


def _members(records: Mapping[str, Record | None]) -> list[str]:
    return [_member(name, actor) for actor, record in records.items() if record for name in record.accounts]


def _encode(record: Record | None) -> bytes:
    return bytes([VERSION]) + msgspec.msgpack.encode(record) if record else b""


def _decode(stored: bytes) -> Record:
    if stored[0] > VERSION:
        raise Incompatible("a later release wrote the usage records: upgrade")
    return msgspec.msgpack.decode(stored[1:], type=Record)
