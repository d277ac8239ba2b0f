-- Swaps staged keys in for some or all of a model's parts, creating the model if it is not there.
--
-- uses     model, paging, deferred
-- KEYS     <every stored part, those of old formats and the staged keys>, hold, review
-- options  staged (how those keys' names start), sizes (of each, by part), revision and holder
--          (if there is a model to replace), head (if the new state was worked out from that one),
--          open_ids (false, or a page of the ids that were served since they were staged)
-- returns  "ok", or why it refused: "changed", "evicted" or "behind"

check_before_writing({meta = 'hash', events = 'stream', requests = 'stream'})
local revision, head = unpack(call('HMGET', key.meta, 'revision', 'head'))
if revision ~= (options.revision or false) or options.head and head ~= options.head then return 'changed' end
if revision and call('HGET', key.hold, 'holder') ~= options.holder then return 'changed' end

-- A key that was evicted while it was being staged has been made again by the next page.
for part, size in pairs(options.sizes) do
  local source = key[options.staged .. part]
  local kind = call('TYPE', source).ok
  local found = kind == 'hash' and call('HLEN', source) or kind == 'zset' and call('ZCARD', source) or call('STRLEN', source)
  if found ~= size then return 'evicted' end
end

local open_ids, more = {}, false
if options.open_ids then open_ids, more = read_page(options.open_ids) end
if more then return 'behind' end

if not revision then create_groups() end
call('UNLINK', key.counts, key.moments, key.vectors) -- of old formats
start_log(1)
call('HDEL', key.meta, 'erased', 'succeeds')
-- A predictor may answer from the model that a repair started from, while it loads this one.
if options.head then call('HSET', key.meta, 'succeeds', revision) end
for part, size in pairs(options.sizes) do
  call('UNLINK', key[part])
  if size > 0 then
    call('RENAME', key[options.staged .. part], key[part])
    call('PERSIST', key[part])
  end
end
if options.sizes.served then
  call('UNLINK', key.review)
  call('HSET', key.meta, 'reindex_after', 0)
end
for _, row in ipairs(open_ids) do
  if row[3] then
    call('ZADD', key.id_times, row[2], row[1])
    call('HSET', key.served, row[1], row[3])
  end
end
note_deferred_span()
return 'ok'
