-- Acknowledges a batch of events and stores all that it changes, or does nothing.
--
-- uses     progress, merge, log, ids, review, deferred, history, rejections, unknown_fields
-- KEYS     <the stored parts that it may change>, events, dead, hold
-- options  revision, head (false unless commits go in stream order), max_classes, dead_letters,
--          types (of the keys, by name), changes (each with part and merge), erases (a row is
--          forgotten, so a checkpoint must follow),
--          holder (false for a trainer), pending (consumer, total and last, of all the entries
--          that it has read; or false), slice (false, or start, stop and consumer; stop is
--          false in an entry's last slice), and those of note_unknown_fields, log_change, touch_ids,
--          trace_rejections and the history
-- lists    the entries; the delta, if any; the classes' names; each change's fields, then its
--          values; the trace's records; dead letters
-- returns  "ok", or why it refused: "spec", "pending", "order", "slice", "classes" or "held"

local entries, delta, class_names, changes = next_list(), next_list()[1], next_list(), options.changes
for _, change in ipairs(changes) do change.fields, change.values = next_list(), next_list() end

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
  local slices, start = progress.slices or {}, options.slice and options.slice.start or 0
  for _, id in ipairs((start > 0 or next(slices)) and entries or {}) do
    if (slices[id] or 0) ~= start then return false end
  end
  return true
end

-- Claiming the entry tells other trainers that it is still being worked on.
local function note_slice(progress, slice)
  progress.slices = progress.slices or {}
  progress.slices[entries[1]] = slice.stop or nil
  if slice.stop and #call('XCLAIM', key.events, 'trainers', slice.consumer, 0, entries[1], 'JUSTID') == 0 then
    call('HINCRBY', key.stats, 'lost_trainers', 1)
  end
end

-- A class gets its name when it arrives, and loses it when it goes. Nil if there is no room.
local function name_classes(classes)
  local names, arrivals = {part = 'names', fields = classes.fields, values = {}}, 0
  for i, old in ipairs(read(key.classes, classes.fields)) do
    names.values[i] = classes.values[i] == GONE and GONE or not old and class_names[i]
    if not old and classes.values[i] ~= GONE then arrivals = arrivals + 1 end
  end
  if arrivals == 0 or call('HLEN', key.classes) + arrivals <= options.max_classes then return names end
end

write.history, write.history_edit = write_history, edit_history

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

-- Work out every field's new value.

local touched_ids, is_touched, deferred_ids = {}, {}, {}
for i = 1, #changes do
  local change = changes[i]
  if new_values[change.merge] then
    change.values = new_values[change.merge](key[change.part], change.fields, change.values)
  end
  if change.part == 'classes' then
    local names = name_classes(change)
    if not names then return 'classes' end
    changes[#changes + 1] = names
  elseif change.part == 'deferred_ids' then
    deferred_ids = change.fields
  elseif change.part == 'learned' or change.part == 'served' then
    -- An export or a rebuild learns from `id_times` that a record has changed or gone.
    for _, id in ipairs(change.fields) do
      if not is_touched[id] then touched_ids[#touched_ids + 1], is_touched[id] = id, true end
    end
  end
end

-- Write. Once a script has written, Redis lets it finish even at maxmemory, and XACK needs none.

if options.slice and options.slice.stop then ranges = {} end
acknowledge(#ranges > 0 and entries or {})
if options.slice then note_slice(progress, options.slice) end
for _, change in ipairs(changes) do
  (write[change.merge or ''] or write_hash)(key[change.part], change.fields, change.values)
end
local position = delta and log_change('delta', delta)
if options.erases and position then call('HSET', key.meta, 'erased', position) end
if #touched_ids > 0 then touch_ids(touched_ids) end
update_queue(touched_ids)
update_queue(deferred_ids)
if options.unknown_fields then note_unknown_fields() end
trace_rejections(next_list())
while cursor < #ARGV do
  call('XADD', key.dead, 'MAXLEN', options.dead_letters, '*', unpack(next_list()))
end
for _, range in ipairs(ranges) do table.insert(progress.done, range) end
save_progress(key.events, 'trainers', progress)
if options.max_ids then note_deferred_span() end
return 'ok'
