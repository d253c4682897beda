"""The Lua scripts, and the programs that the write script runs. They only compare and set."""

from __future__ import annotations

from collections import defaultdict

from scheduler.actor import Actor, State, Timer
from scheduler.records import codec, undo
from scheduler.records.prefix import KEY_PREFIX
from scheduler.records.protocol import Change, Refusal

_NAMES = (
    *("format", "term", "leader", "batch"),
    *("actors", "names", "labels", "active", "blobs", "blob-counts", *Timer),
    *("references", "released", "pins"),
    *("workers", "beats", "draining"),
)
KEY = {name: KEY_PREFIX + name for name in _NAMES}
KEYS = [*KEY.values(), undo.KEY]  # Every script is given them all.

_PRELUDE = "local K = {" + ", ".join(f"['{name}'] = KEYS[{i}]" for i, name in enumerate(_NAMES, 1)) + "}\n"
DEPOSED = -1
_FENCED = _PRELUDE + f"if redis.call('HGET', K.term, 'token') ~= ARGV[1] then return {DEPOSED} end\n"

# token, address, milliseconds, format -> format found, term number or 0
ACQUIRE = f"""{_PRELUDE}
local format = tonumber(redis.call('GET', K.format) or ARGV[4])
if format > tonumber(ARGV[4]) then return {{format, 0}} end
if redis.call('HGET', K.term, 'token') ~= ARGV[1] then
  if redis.call('EXISTS', K.leader) == 1 then return {{format, 0}} end
  redis.call('HSET', K.term, 'token', ARGV[1])
  redis.call('HINCRBY', K.term, 'number', 1)
  redis.call('DEL', K.batch)
end
redis.call('SET', K.format, ARGV[4])
redis.call('SET', K.leader, ARGV[2], 'PX', ARGV[3])
return {{format, tonumber(redis.call('HGET', K.term, 'number'))}}
"""
EXTEND = _FENCED + "redis.call('SET', K.leader, ARGV[2], 'PX', ARGV[3]) return 1"
RESIGN = _FENCED + "redis.call('HDEL', K.term, 'token') return redis.call('DEL', K.leader)"

EARLIEST = f"""{_PRELUDE}
return redis.call('ZRANGEBYSCORE', K[ARGV[1]], '-inf', '+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[2])
"""

MARK_DRAINING = f"""{_FENCED}
if redis.call('HEXISTS', K.workers, ARGV[2]) == 0 then return 0 end
return redis.call('SADD', K.draining, ARGV[2])
"""
BLOCK_RENEWALS = _FENCED + "return redis.call('HDEL', K.beats, ARGV[2])"
REVOKE = f"""{_FENCED}
local worker = ARGV[2]
if ARGV[3] ~= '' and (redis.call('HGET', K.beats, worker) or '0') ~= ARGV[3] then return 0 end
redis.call('HDEL', K.workers, worker)
redis.call('HDEL', K.beats, worker)
redis.call('SREM', K.draining, worker)
return 1
"""
REGISTER = f"""{_PRELUDE}
if redis.call('HSETNX', K.workers, ARGV[1], ARGV[2]) == 1 then redis.call('HSET', K.beats, ARGV[1], 1) end
return 1
"""
RENEW = f"""{_PRELUDE}
if redis.call('HEXISTS', K.beats, ARGV[1]) == 0 then return 0 end
return redis.call('HINCRBY', K.beats, ARGV[1], 1)
"""
REGISTRATIONS = f"""{_PRELUDE}
local all, found = redis.call('HGETALL', K.workers), {{}}
for i = 1, #all, 2 do
  local beat = redis.call('HGET', K.beats, all[i]) or '0'
  found[#found + 1] = {{all[i + 1], beat, redis.call('SISMEMBER', K.draining, all[i])}}
end
return found
"""

# token, sequence, then for each change its length and its instructions, of four words each.
# Redis does not roll back, so a change's comparisons all come before its first write.
WRITE = f"""{undo.PRELUDE}{_FENCED}
local last = redis.call('HMGET', K.batch, 'sequence', 'answer')
if last[1] and tonumber(last[1]) >= tonumber(ARGV[2]) then return cmsgpack.unpack(last[2]) end

local function count(key, id, delta)
  if redis.call('HINCRBY', key, id, delta) > 0 then return true end
  redis.call('HDEL', key, id)
end
local function refer(id, delta)
  if not count(K.references, id, delta) then redis.call('SADD', K.released, id) end
end

local function run(first, stop)
  local references = 0
  for i = first, stop - 1, 4 do
    local op, key, a, b = ARGV[i], K[ARGV[i + 1]], ARGV[i + 2], ARGV[i + 3]
    if op == '{Refusal.STALE}' then
      local record = redis.call('HGET', key, a) or ''
      if record:sub(1, math.max(#b, 1)) ~= b then return {{op, a, 0}} end
    elseif op == '{Refusal.NAME_TAKEN}' then
      local found = redis.call('ZRANGEBYLEX', key, '[' .. a, '(' .. a .. '\\255', 'LIMIT', 0, 1)
      if found[1] then return {{op, b, 0}} end
    elseif op == '{Refusal.UNREFERENCED}' then
      if redis.call('HEXISTS', key, a) == 0 then return {{op, a, 0}} end
    elseif op == 'refer' then
      refer(a, b)
    elseif op == 'share' then
      if not count(key, a, b) then redis.call('HDEL', K.blobs, a) end
    elseif op == 'pin' then
      local old = redis.call('HGET', key, a)
      if b == '' then redis.call('HDEL', key, a) else redis.call('HSET', key, a, b) refer(b, 1) end
      if old then refer(old, -1) end
    elseif op == 'report' then
      references = tonumber(redis.call('HGET', key, a) or 0)
    elseif op == 'HDEL' or op == 'ZREM' or op == 'SADD' or op == 'SREM' then
      redis.call(op, key, a)
    else
      redis.call(op, key, a, b)
    end
  end
  return {{'', '', references}}
end

local answer, i = {{}}, 3
while i <= #ARGV do
  local stop = i + 1 + 4 * tonumber(ARGV[i])
  answer[#answer + 1] = run(i + 1, stop)
  i = stop
end
redis.call('HSET', K.batch, 'sequence', ARGV[2], 'answer', cmsgpack.pack(answer))
return answer
"""

Word = str | bytes | int | float
_STALE, _NAME_TAKEN, _UNREFERENCED = (refusal.encode() for refusal in Refusal)
_TIMERS = tuple(Timer)


def program(change: Change) -> list[Word]:
    """The arguments that make the write script apply `change`."""
    checks: list[Word] = []
    writes: list[Word] = []
    shares: defaultdict[bytes, int] = defaultdict(int)
    for before, after in change.actors:
        actor = before or after
        assert actor is not None
        checks += (_STALE, "actors", actor.id, codec.header(before) if before else "")
        if before is None:
            name = codec.name_key(actor.atespace, actor.name)
            checks += (_NAME_TAKEN, "names", name, str(actor))
        writes += (
            ("HSET", "actors", actor.id, codec.encode(after)) if after else ("HDEL", "actors", actor.id, "")
        )
        writes += _reindex(actor, before, after)
        old_blobs, new_blobs = codec.blobs(before) if before else (), codec.blobs(after) if after else ()
        if old_blobs != new_blobs:
            for blob in old_blobs:
                shares[blob] -= 1
            for blob in new_blobs:
                shares[blob] += 1

    for blob, delta in shares.items():
        if delta > 0:
            writes += ("HSETNX", "blobs", codec.digest(blob), blob)
        if delta:
            writes += ("share", "blob-counts", codec.digest(blob), delta)
    for snapshot, delta in change.reference_deltas().items():
        if delta > 0 and snapshot != change.minted:
            checks += (_UNREFERENCED, "references", snapshot, "")
        writes += ("refer", "references", snapshot, delta)
    if change.pin:
        holder, pinned = change.pin
        if pinned is not None and pinned != change.minted:
            checks += (_UNREFERENCED, "references", pinned, "")
        writes += ("pin", "pins", holder, pinned or "")
    if len(change.actors) == 1 and (only := change.actors[0][1]) and only.state is State.RESUMING:
        writes += ("report", "references", only.snapshot or "", "")
    return [(len(checks) + len(writes)) // 4, *checks, *writes]


def _reindex(actor: Actor, before: Actor | None, after: Actor | None) -> list[Word]:
    words: list[Word] = []
    if before is None or after is None or before.labels != after.labels:
        entry = codec.name_key(actor.atespace, actor.name) + actor.id.encode()
        words += ("ZADD", "names", 0, entry) if after else ("ZREM", "names", entry, "")
        for label in before.labels.items() if before else ():
            words += ("ZREM", "labels", codec.label_key(label) + entry, "")
        for label in after.labels.items() if after else ():
            words += ("ZADD", "labels", 0, codec.label_key(label) + entry)
    if _is_active(before) != (is_active := _is_active(after)):
        words += ("SADD" if is_active else "SREM", "active", actor.id, "")
    for timer in _TIMERS if (before and before.has_times) or (after and after.has_times) else ():
        was, at = timer.of(before) if before else None, timer.of(after) if after else None
        if was != at:
            words += (
                ("ZREM", timer.value, actor.id, "") if at is None else ("ZADD", timer.value, at, actor.id)
            )
    return words


def _is_active(actor: Actor | None) -> bool:
    return actor is not None and actor.state is not State.SUSPENDED
