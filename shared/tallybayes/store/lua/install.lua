-- Swaps staged keys in for some or all of a model's parts, creating the model if it is not there.
--
-- uses     groups, paging, deferred
-- KEYS     <every stored part, those of old formats and the staged keys>, meta, changes, events, requests, hold
-- KEYS     review
-- options  format, spec, token,
--          revision (of the model to replace; false if there must be none), holder,
--          head (the state that the new one was worked out from; false for an import),
--          staged (each with part, source, type and size),
--          open_ids (false, or a page of the ids that were served since they were staged)
-- returns  "ok", or why it refused: "changed", "evicted" or "behind"

check_before_writing({meta = 'hash', events = 'stream', requests = 'stream'})
local revision, head = unpack(call('HMGET', key.meta, 'revision', 'head'))
if revision ~= options.revision or options.head and head ~= options.head then return 'changed' end
if revision and call('HGET', key.hold, 'holder') ~= options.holder then return 'changed' end

-- A key that was evicted while it was being staged has been made again by the next page.
for _, staged in ipairs(options.staged) do
  local source = key[staged.source]
  local size = staged.type == 'hash' and call('HLEN', source)
    or staged.type == 'zset' and call('ZCARD', source) or call('STRLEN', source)
  if size ~= staged.size then return 'evicted' end
end

local open_ids, served = options.open_ids, {}
if open_ids then
  local rows, more = read_page(open_ids)
  for _, row in ipairs(rows) do served[#served + 1] = row[3] and row or nil end
  if more then return 'behind' end
end

for stream, group in pairs(revision and {} or {[key.events] = 'trainers', [key.requests] = 'predictors'}) do
  if not groups_of(stream)[group] then
    call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
    call('HSET', key.meta, 'progress_' .. group, NO_PROGRESS)
  end
end
-- The new head follows from no logged change, so every replica reloads.
call('UNLINK', key.changes, key.counts, key.moments, key.vectors) -- the last three are of old formats
call('HSET', key.meta, 'format', options.format, 'spec', options.spec,
  'revision', options.token, 'head', options.token, 'offset', 1)
call('HDEL', key.meta, 'erased')
-- A predictor may answer from the model that a repair started from, while it loads this one.
if options.head then call('HSET', key.meta, 'succeeds', revision) else call('HDEL', key.meta, 'succeeds') end
for _, staged in ipairs(options.staged) do
  call('UNLINK', key[staged.part])
  if staged.part == 'served' then
    call('UNLINK', key.review)
    call('HSET', key.meta, 'reindex_after', 0)
  end
  if staged.size > 0 then
    call('RENAME', key[staged.source], key[staged.part])
    call('PERSIST', key[staged.part])
  end
end
for _, row in ipairs(served) do
  call('ZADD', key.id_times, row[2], row[1])
  call('HSET', key.served, row[1], row[3])
end
note_deferred_span()
return 'ok'
