-- Put in front of every script.
--
-- ARGV[1] is a JSON object of options. Lists follow, each after its length.
-- Redis never undoes a script's writes, so a script checks everything before its first one.

local options = cjson.decode(ARGV[1])
local cursor = 1

local function next_list()
  local list, length = {}, tonumber(ARGV[cursor + 1])
  for i = 1, length do list[i] = ARGV[cursor + 1 + i] end
  cursor = cursor + 1 + length
  return list
end

-- `unpack` fails past 7,999 values. The step is even, to keep pairs together.
local function in_steps(items, call)
  for first = 1, #items, 2000 do call(unpack(items, first, math.min(first + 1999, #items))) end
end

local function call_with(command, key, items)
  in_steps(items, function(...) redis.call(command, key, ...) end)
end

local function whole(number) return string.format('%d', number) end

local function as_map(flat)
  local map = {}
  for i = 1, #flat, 2 do map[flat[i]] = flat[i + 1] end
  return map
end

local function exists(key) return redis.call('EXISTS', key) == 1 end

local function now_us()
  local time = redis.call('TIME')
  return time[1] * 1000000 + time[2]
end

local function id_before(one, other)
  local ms, sequence = string.match(one, '^(%d+)-(%d+)')
  local other_ms, other_sequence = string.match(other, '^(%d+)-(%d+)')
  if ms ~= other_ms then return tonumber(ms) < tonumber(other_ms) end
  return tonumber(sequence) < tonumber(other_sequence)
end

-- A stream's consumer groups by name, each with `floor`: it has acknowledged all below that id.
local function groups_of(stream)
  local groups = {}
  if not exists(stream) then return groups end
  for _, flat in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
    local group = as_map(flat)
    local ms, sequence = string.match(group['last-delivered-id'], '(%d+)-(%d+)')
    group.floor = ms .. '-' .. whole(math.min(sequence + 1, 2 ^ 53))
    if group.pending > 0 then
      local oldest = redis.call('XPENDING', stream, group.name, '-', '+', 1)[1][1]
      if id_before(oldest, group.floor) then group.floor = oldest end
    end
    groups[group.name] = group
  end
  return groups
end

local function ensure_group(stream, name)
  if not groups_of(stream)[name] then redis.call('XGROUP', 'CREATE', stream, name, '0', 'MKSTREAM') end
end

-- Appends to the change log and moves the head. An entry's id is the number of bytes logged
-- so far, which lets one XTRIM cap the log by size.
local function log_change(meta, changes, kind, body)
  local head, offset = unpack(redis.call('HMGET', meta, 'head', 'offset'))
  offset = offset + #body + 100
  redis.call('XADD', changes, 'MAXLEN', options.log_entries, whole(offset) .. '-0',
    'after', head, 'token', options.token, kind, body)
  redis.call('XTRIM', changes, 'MINID', whole(math.max(offset - options.log_bytes, 0)))
  redis.call('HSET', meta, 'head', options.token, 'offset', whole(offset))
end

-- Notes a write to those ids, and evicts the oldest that are past `remember` or `max_ids`.
local function touch_ids(ids, times, learned, served, stats)
  local now, scored = now_us(), {}
  for i, id in ipairs(ids) do scored[2 * i - 1], scored[2 * i] = whole(now - #ids + i), id end
  call_with('ZADD', times, scored)
  local expired = redis.call('ZCOUNT', times, '-inf', whole(now - options.remember_us))
  local excess = math.max(expired, redis.call('ZCARD', times) - options.max_ids)
  excess = math.min(excess, #ids + 5000)
  if excess > 0 then
    local oldest = redis.call('ZRANGE', times, 0, excess - 1)
    call_with('HDEL', learned, oldest)
    call_with('HDEL', served, oldest)
    redis.call('ZREMRANGEBYRANK', times, 0, excess - 1)
    redis.call('HINCRBY', stats, 'evicted', excess)
  end
end

