-- A worker's chores for its stream: beat, take over stale entries, trim, and tidy up.
--
-- KEYS     stream, meta, workers, id_times, learned, served, stats
-- options  group, consumer, reclaim_ms, retain_ms, claim, dead_after_ms,
--          revision, and with ids: remember_us, max_ids
-- returns  nil if there is no model; else the time in ms, and how many entries it took over

local stream, meta, workers, id_times, learned, served, stats = unpack(KEYS)
local group, consumer = options.group, options.consumer
if not exists(meta) then return nil end

redis.call('XACK', stream, group, '0-1') -- at maxmemory, this lets the trim below happen
ensure_group(stream, group)
local now = math.floor(now_us() / 1000)

redis.call('ZADD', workers, whole(now), group .. ' ' .. consumer)
redis.call('ZREMRANGEBYSCORE', workers, '-inf', whole(now - options.dead_after_ms))

local function take_over(count)
  local reply = redis.call('XAUTOCLAIM', stream, group, consumer, whole(options.reclaim_ms), '0-0',
    'COUNT', count, 'JUSTID')
  local deleted = #(reply[3] or {})
  if deleted > 0 then redis.call('HINCRBY', stats, 'lost_' .. group, deleted) end
  return #reply[2] + deleted
end
-- Looking costs in proportion to the count, and there is seldom anything to find.
local claimed = take_over(10)
if claimed > 0 then claimed = claimed + take_over(options.claim) end

-- Nobody else's group may lose an entry either, so the floor is the lowest of them all.
local floor = whole(math.max(now - options.retain_ms + 1, 0)) .. '-0'
for _, other in pairs(groups_of(stream)) do
  if id_before(other.floor, floor) then floor = other.floor end
end
redis.call('XTRIM', stream, 'MINID', floor)

-- Deleting a consumer would discard what it holds, so only the empty-handed go.
for _, flat in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local other = as_map(flat)
  if other.pending == 0 and other.idle > options.dead_after_ms then
    redis.call('XGROUP', 'DELCONSUMER', stream, group, other.name)
  end
end

if options.max_ids and redis.call('HGET', meta, 'revision') == options.revision then
  touch_ids({}, id_times, learned, served, stats)
end

return {now, claimed}
