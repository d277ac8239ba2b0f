-- Replaces one segment of the checkpoint with a newer one, or with several that cover its range.
--
-- uses     clock, log
-- KEYS     meta, changes, checkpoint, segments
-- options  revision, head and position (of the replica that they were taken from),
--          was (the position of the segment, which has the first name)
-- lists    the names; the segments
-- returns  1, or 0 if the segment has been replaced or the replica is not of this log

local names, segments = next_list(), next_list()
local revision, head = unpack(call('HMGET', key.meta, 'revision', 'head'))
if revision ~= options.revision then return 0 end
check_before_writing({checkpoint = 'hash', segments = 'zset', changes = 'stream'})
if tonumber(call('ZSCORE', key.segments, names[1]) or 0) ~= options.was then return 0 end
if head ~= options.head then
  local id = whole(options.position) .. '-0'
  local entry = call('XRANGE', key.changes, id, id)[1]
  if not entry or entry[2][4] ~= options.head then return 0 end
end

local before = folded()
call('HDEL', key.checkpoint, '') -- at maxmemory, this lets the rest run
for i, name in ipairs(names) do
  call('HSET', key.checkpoint, name, segments[i])
  call('ZADD', key.segments, whole(options.position), name)
end
if folded() > before then
  -- What was folded just now stays a moment, for replicas that are a few entries behind.
  trim_log(before)
  call('HSET', key.meta, 'folded_at', whole(now_us() / 1000))
end
return 1
