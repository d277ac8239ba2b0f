-- A worker's visit to one stream: mend the group, send a heartbeat, claim stale entries, trim.
--
-- uses     progress, predictions, ids, deferred, history, log
-- KEYS     <the stream>, workers, checkpoint, segments
-- options  group, consumer, lease_ms (how long the heartbeat is good for beyond the usual),
--          reclaim_ms, claim (how many at most), retain_ms, dead_after_ms,
--          counters (a head, and the model's size then), those of maintain_log,
--          revision, and those of touch_ids and the history, if the model has them
-- returns  nil if there is no model; else the time in ms, the spec's revision, the log's head,
--          how many entries it claimed, whether it mended the group, how many events are
--          deferred, whether default labels may be due, and how far the log is to be folded

local stream, name, consumer = KEYS[1], options.group, options.consumer

-- Puts the group back where the model's record says that it should be.
local function mend_group()
  local progress = load_progress(stream, name)
  local group = groups_of(stream)[name]
  if not group or id_before(group.delivered, progress.done[#progress.done][2]) then
    drop_if_stream_is_new(stream, progress)
  end
  local last, mended = progress.done[1][2], true
  if not group then
    call('XGROUP', 'CREATE', stream, name, last, 'MKSTREAM')
  elseif id_before(group.delivered, last) or any_entry(stream, last, group.floor) then
    call('XGROUP', 'SETID', stream, name, last)
  else
    mended = false
  end
  save_progress(stream, name, progress)
  return mended
end

local function claim(count)
  local reply = call('XAUTOCLAIM', stream, name, consumer, whole(options.reclaim_ms), '0-0', 'COUNT', count, 'JUSTID')
  local deleted = #(reply[3] or {})
  if deleted > 0 then call('HINCRBY', key.stats, 'lost_' .. name, deleted) end
  return #reply[2] + deleted
end

-- The id below which entries are older than `retain_ms`. Ids that lie in the future tell no age,
-- so then the group's position is noted, and used once that long has passed.
local function retention_floor(now, group)
  local by_clock = whole(math.max(now - options.retain_ms + 1, 0)) .. '-0'
  if id_before(group.floor, whole(now + 1000) .. '-0') then return by_clock end
  local field = 'trim_' .. name
  local noted_at, noted = string.match(call('HGET', key.meta, field) or '', '(%d+) (.+)')
  if noted_at and now - noted_at < options.retain_ms then return by_clock end
  call('HSET', key.meta, field, whole(now) .. ' ' .. group.floor)
  return options.retain_ms == 0 and group.floor or noted or by_clock
end

-- Nobody else's group may lose an entry either, so the floor is the lowest of them all.
local function trim(now)
  local groups = groups_of(stream)
  local floor = retention_floor(now, groups[name])
  for _, group in pairs(groups) do
    if id_before(group.floor, floor) then floor = group.floor end
  end
  call('XTRIM', stream, 'MINID', floor)
end

-- Deleting a consumer would discard what it holds, so only those that hold nothing go.
local function remove_dead_consumers()
  for _, flat in ipairs(call('XINFO', 'CONSUMERS', stream, name)) do
    local other = as_map(flat)
    if other.pending == 0 and other.idle > options.dead_after_ms then
      call('XGROUP', 'DELCONSUMER', stream, name, other.name)
    end
  end
end

local revision, head = unpack(call('HMGET', key.meta, 'revision', 'head'))
if not revision then return nil end
check_before_writing({predictions = name == 'predictors' and 'stream' or nil, workers = 'zset', deferred_order = 'zset'})
check_types(ID_TYPES)
if options.max_history then check_types(HISTORY_TYPES) end
local now = math.floor(now_us() / 1000)

call('XACK', stream, name, '0-1') -- at maxmemory, this lets the rest run
local mended = mend_group()
call('ZADD', key.workers, whole(now + options.lease_ms), name .. ' ' .. consumer)
call('ZREMRANGEBYSCORE', key.workers, '-inf', whole(now - options.dead_after_ms))

-- Looking costs in proportion to the count, and there is seldom anything to find.
local claimed = options.claim > 0 and claim(10) or 0
if claimed > 0 then claimed = claimed + claim(options.claim) end
trim(now)
if name == 'predictors' then trim_predictions() end
remove_dead_consumers()

if options.max_history and revision == options.revision then trim_history(0, 0) end

local defaults_due = false
if options.max_ids and revision == options.revision then
  if options.default_after_us and name == 'trainers' then
    defaults_due = select(2, ids_due(now * 1000 - options.default_after_us, 1))
  end
  touch_ids({})
end
if head == options.counters[1] and call('HGET', key.checkpoint, 'counters') ~= whole(options.counters[2]) then
  call('HSET', key.checkpoint, 'counters', whole(options.counters[2]))
end
local fold_until = name == 'trainers' and maintain_log(now) or 0
return {now, revision, head, claimed, mended and 1 or 0, note_deferred_span(), defaults_due and 1 or 0, fold_until}
