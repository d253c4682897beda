"""The undo log, by which a backup reads the records of one moment while they go on changing.

While the hash `KEY` exists, scripts store in it the value that each item had before its first change. A field
is the item's kind, its key, NUL and its name. A value is "=" and the old value, or empty if there was none.
"""

from scheduler.records.prefix import NOT_A_RECORD

KEY = f"{NOT_A_RECORD}undo"

# A script that starts with this is given `KEY` as its last key. It may DEL only small hashes.
PRELUDE = """
local redis, undo = redis, KEYS[#KEYS]
local is_logging = redis.call('EXISTS', undo) == 1
if is_logging then
  local call = redis.call
  local function keep(kind, key, name, old)
    call('HSETNX', undo, kind .. ' ' .. key .. '\\0' .. name, old and '=' .. old or '')
  end
  local function field(key, name) keep('hash', key, name, call('HGET', key, name)) end
  local function member(key, name) keep('set', key, name, call('SISMEMBER', key, name) == 1 and '') end
  local function scored(key, name) keep('zset', key, name, call('ZSCORE', key, name)) end
  local function text(key) keep('string', key, '', call('GET', key)) end
  local function each(log, step)
    return function(key, ...)
      local words = {...}
      for i = 1, #words, step do log(key, words[i]) end
    end
  end
  local before = {
    HSET = each(field, 2), HSETNX = field, HINCRBY = field, HDEL = each(field, 1),
    SADD = each(member, 1), SREM = each(member, 1), ZREM = each(scored, 1), SET = text, INCR = text,
  }
  function before.ZADD(key, ...)
    local words = {...}
    for i = #words, 2, -2 do scored(key, words[i]) end
  end
  function before.DEL(key)
    for _, name in ipairs(call('HKEYS', key)) do field(key, name) end
  end
  function before.XDEL(key, id)
    local entry = call('XRANGE', key, id, id)[1]
    if entry then keep('stream', key, id, cmsgpack.pack(entry[2])) end
  end
  redis = {pcall = redis.pcall, call = function(command, ...)
    if before[command] then before[command](...) end
    return call(command, ...)
  end}
end
"""
