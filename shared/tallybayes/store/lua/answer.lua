-- Acknowledges requests and delivers their replies, each at most once.
-- It needs the `served` library only with ids or `window`, `predictions` only to reply there, and
-- `unknown_fields` only if it is given any.
--
-- KEYS     requests, predictions, the reply lists; with ids, those of touch_ids; with `window`,
--          statuses and stats; those of note_unknown_fields
-- options  with ids, those of touch_ids; window and expected (a letter's code), if the answers'
--          statuses are kept; those of note_unknown_fields
-- lists    for each request: its entry id, the position of its reply's key (0 for no reply),
--          the reply, a letter for each answer's status, then each row's id and served record

local streamed = false

local function send(entry, target, reply)
  if target == KEYS[2] then
    call('XADD', target, '*', 'request', entry, 'reply', reply)
    streamed = true
  elseif pcall(function() call('RPUSH', target, reply) end) then -- the caller's key may be no list
    call('EXPIRE', target, 60)
  end
end

check_before_writing({predictions = 'stream'})
if options.max_ids then check_types(ID_TYPES) end
if options.window then check_types({statuses = 'string', stats = 'hash'}) end
if options.unknown_fields then check_types({unknown_fields = 'zset'}) end

local ids, answered, statuses, is_new = {}, 0, {}, false
while cursor < #ARGV do
  local request, before = next_list(), #ids
  local entry, target = request[1], KEYS[tonumber(request[2])]
  -- XACK comes first: after it, Redis lets the script finish even at maxmemory.
  if call('XACK', key.requests, 'predictors', entry) == 1 then
    is_new = true
    if #request > 4 then store_records(entry, request, ids) end
    if target then
      send(entry, target, request[3])
      answered, statuses[#statuses + 1] = answered + #ids - before, request[4]
    end
  end
end

if options.unknown_fields and is_new then note_unknown_fields() end
if streamed then trim_predictions() end
if options.window and #statuses > 0 then note_statuses(table.concat(statuses)) end
if #ids > 0 then count_served(ids, answered) end
