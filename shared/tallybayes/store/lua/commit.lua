-- Acknowledges a batch of events and stores all that it changes, or does nothing.
--
-- uses     progress, hashes, log, ids, review, deferred, history, rejections, unknown_fields
-- KEYS     <the stored parts that it may change>, events, dead, hold
-- options  types (of the keys, by name), revision, head (false unless commits go in stream order),
--          holder (false for a trainer), pending (false, or the consumer, total and last of all the
--          entries that it has read), slice (false, or start, stop and consumer; the last stops at 0),
--          classes (each a label, a change and a name), max_classes, stats, window, outcome_bytes,
--          dead_letters, and those of the libraries
-- lists    the entries; the delta, if any; the outcomes and the served outcomes; the keys of served
--          outcomes to take out; the fields and then the values of each map below; the trace's
--          records; dead letters
-- returns  "ok", or why it refused: "spec", "pending", "order", "slice", "classes" or "held"

local function next_map() return {fields = next_list(), values = next_list()} end

local entries, delta, outcomes, unscored = next_list(), next_list()[1], next_list(), next_list()
local parameters, learned, consumed, reopened = next_map(), next_map(), next_map(), next_map()
local history, history_edits, deferred, deferred_ids = next_map(), next_map(), next_map(), next_map()
local start, stop, consumer = unpack(options.slice or {0, 0})

local function acknowledge(ids)
  in_steps(#ids > 0 and ids or {'0-1'}, function(...) call('XACK', key.events, 'trainers', ...) end)
end

-- Whether the group has nothing pending but what the trainer has read, of which the batch is the start.
-- That is the usual case, and listing the entries would cost more than acknowledging them.
local function has_all_pending()
  local ours, pending = options.pending, call('XPENDING', key.events, 'trainers')
  return ours and pending[1] == ours.total and pending[2] == entries[1] and pending[3] == ours.last
    and #pending[4] == 1 and pending[4][1][1] == ours.consumer
end

-- The batch as ranges of ids that hold no other pending entry, or nil unless it is all pending.
-- XACK ignores who owns an entry, and so does this: the first to commit it wins.
local function pending_ranges()
  local ranges, at, open = {}, 1, nil
  if #entries == 0 then return ranges end
  if has_all_pending() then return {{entries[1], entries[#entries]}} end
  for _, pending in ipairs(call('XPENDING', key.events, 'trainers', entries[1], entries[#entries], 1000000)) do
    if pending[1] == entries[at] then
      if not open then open = {pending[1]}; ranges[#ranges + 1] = open end
      open[2], at = pending[1], at + 1
    else
      open = nil
    end
  end
  return at > #entries and ranges or nil
end

local function is_oldest(ranges)
  return #ranges == 0 or #ranges == 1 and call('XPENDING', key.events, 'trainers', '-', '+', 1)[1][1] == entries[1]
end

-- Entries that were committed before, and that a rewound group has delivered again.
local function repeated(progress)
  local found = {}
  for _, range in ipairs(#entries > 0 and progress.done or {}) do
    if not id_before(range[2], entries[1]) and not id_before(entries[#entries], range[1]) then
      for _, id in ipairs(entries) do
        if not id_before(id, range[1]) and not id_before(range[2], id) then found[#found + 1] = id end
      end
    end
  end
  return found
end

-- Whether the batch takes up each of its entries at the row where that was left.
local function resumes(progress)
  for _, id in ipairs((start > 0 or next(progress.slices)) and entries or {}) do
    if (progress.slices[id] or 0) ~= start then return false end
  end
  return true
end

-- The classes' labels, counts and names, for write_hash. Nil if there is no room for the new ones.
local function count_classes()
  local labels, counts, names, arrivals = {}, {}, {}, 0
  for i, class in ipairs(options.classes) do labels[i] = class[1] end
  for i, old in ipairs(read_hash(key.classes, labels)) do
    local count = (old or 0) + options.classes[i][2]
    counts[i] = count > 0 and whole(count) or ''
    names[i] = count <= 0 and '' or not old and options.classes[i][3]
    if count > 0 and not old then arrivals = arrivals + 1 end
  end
  if arrivals == 0 or call('HLEN', key.classes) + arrivals <= options.max_classes then return labels, counts, names end
end

-- Up to twice the window is held, so that cuts are rare.
local function add_outcomes(target, data)
  local kept = options.window * options.outcome_bytes
  if data ~= '' and call('APPEND', target, data) > 2 * kept then
    call('SET', target, call('GETRANGE', target, -kept, -1))
  end
end

-- A served outcome has its key in bytes 9 to 16.
local function unscore()
  local data, size, struck, kept = call('GETRANGE', key.served_window, 0, -1), options.outcome_bytes, {}, {}
  for _, each in ipairs(unscored) do struck[each] = true end
  for at = 1, #data, size do
    if not struck[string.sub(data, at + 8, at + 15)] then kept[#kept + 1] = string.sub(data, at, at + size - 1) end
  end
  if #kept * size < #data then call('SET', key.served_window, table.concat(kept)) end
end

local function write_deferred()
  write_hash(key.deferred, deferred.fields, deferred.values)
  for i, name in ipairs(deferred.fields) do
    local ms = string.match(name, '^0*(%d+)')
    if deferred.values[i] == '' then call('ZREM', key.deferred_order, name) else call('ZADD', key.deferred_order, ms, name) end
  end
  for i, id in ipairs(deferred_ids.fields) do
    if call('HINCRBY', key.deferred_ids, id, deferred_ids.values[i]) <= 0 then call('HDEL', key.deferred_ids, id) end
  end
end

-- A request that has come since the trainer read the id's records is spared.
local function write_ids()
  write_hash(key.learned, learned.fields, learned.values)
  local served = read_hash(key.served, consumed.fields)
  for i, as_read in ipairs(consumed.values) do served[i] = served[i] == as_read and '' end
  write_hash(key.served, consumed.fields, served)
  for i, old in ipairs(read_hash(key.served, reopened.fields)) do reopened.values[i] = not old and reopened.values[i] end
  write_hash(key.served, reopened.fields, reopened.values)

  -- An export or a rebuild learns from `id_times` that a record has changed or gone.
  local ids, is_listed = {}, {}
  for _, map in ipairs({learned, consumed, reopened}) do
    for _, id in ipairs(map.fields) do
      if not is_listed[id] then ids[#ids + 1], is_listed[id] = id, true end
    end
  end
  if #ids > 0 then touch_ids(ids) end
  update_queue(ids)
  update_queue(deferred_ids.fields)
end

-- Check.

local revision, head = unpack(call('HMGET', key.meta, 'revision', 'head'))
if revision ~= options.revision then return 'spec' end
local ranges = pending_ranges()
if not ranges then return 'pending' end
check_before_writing(options.types)
if options.unknown_fields then check_types({unknown_fields = 'zset'}) end
if call('HGET', key.hold, 'holder') ~= options.holder then return 'held' end

local progress = load_progress(key.events, 'trainers')
if #repeated(progress) > 0 then
  drop_if_stream_is_new(key.events, progress)
  local again = repeated(progress)
  if #again > 0 then
    acknowledge(again)
    return 'pending'
  end
end
if not resumes(progress) then return 'slice' end
if options.head and not (head == options.head and is_oldest(ranges)) then return 'order' end
local labels, counts, names = count_classes()
if not labels then return 'classes' end

-- Write. Once a script has written, Redis lets it finish even at maxmemory, and XACK needs none.

acknowledge(stop == 0 and entries or {})
if options.slice then progress.slices[entries[1]] = stop > 0 and stop or nil end
if stop == 0 then
  for _, range in ipairs(ranges) do table.insert(progress.done, range) end
else -- claiming the entry tells other trainers that it is still being worked on
  local claimed = call('XCLAIM', key.events, 'trainers', consumer, 0, entries[1], 'JUSTID')
  if #claimed == 0 then call('HINCRBY', key.stats, 'lost_trainers', 1) end
end
write_hash(key.classes, labels, counts)
write_hash(key.names, labels, names)
write_hash(key.memory, parameters.fields, parameters.values)
for name, amount in pairs(options.stats) do call('HINCRBY', key.stats, name, whole(amount)) end
if #unscored > 0 then unscore() end
add_outcomes(key.window, outcomes[1])
add_outcomes(key.served_window, outcomes[2])
write_deferred()
write_ids()
if #history.fields > 0 then write_history(history.fields, history.values) end
if #history_edits.fields > 0 then edit_history(history_edits.fields, history_edits.values) end
local position = delta and log_change('delta', delta)
if options.stats.forgotten and position then call('HSET', key.meta, 'erased', position) end -- so a fold is due
if options.unknown_fields then note_unknown_fields() end
trace_rejections(next_list())
while cursor < #ARGV do
  call('XADD', key.dead, 'MAXLEN', options.dead_letters, '*', unpack(next_list()))
end
save_progress(key.events, 'trainers', progress)
if options.max_ids then note_deferred_span() end
return 'ok'
