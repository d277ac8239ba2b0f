-- One step of a migration: `write` a segment, `finish`, or `abandon` what was written.
--
-- uses     model
-- KEYS     checkpoint, segments, counts, moments, vectors
-- options  step, head (of the model that was read); to finish, segments (how many)
-- lists    to write: the segment's name and its bytes; to finish: the number of counters
-- returns  1, or 0 if the model has changed since it was read

local items = next_list()
local head, staged_from = unpack(call('HMGET', key.meta, 'head', 'migrating'))
if head ~= options.head then return 0 end
check_before_writing({checkpoint = 'hash', segments = 'zset'})

if options.step == 'finish' then
  if staged_from ~= head or call('ZCARD', key.segments) ~= options.segments then return 0 end
  call('UNLINK', key.counts, key.moments, key.vectors)
  call('HDEL', key.meta, 'migrating')
  call('HSET', key.checkpoint, 'counters', items[1])
  call('HSET', key.meta, 'reindex_after', 0)
  start_log(1)
  return 1
end

if options.step == 'abandon' or staged_from ~= head then
  call('UNLINK', key.checkpoint, key.segments)
  call('HDEL', key.meta, 'migrating')
end
if options.step == 'write' then
  call('HSET', key.checkpoint, items[1], items[2])
  call('ZADD', key.segments, 1, items[1])
  call('HSET', key.meta, 'migrating', head)
end
return 1
