-- Acknowledges a batch of events and stores all that it changes, or does nothing.
--
-- KEYS     as named below
-- options  revision, head (false unless commits go in stream order), max_classes, window_bytes,
--          dead_letters, token, log_bytes, log_entries, remember_us, max_ids
-- lists    as named below
-- returns  "ok", or why it refused: "spec", "pending", "order" or "classes"

local events, meta, changes, classes, names, counts, moments, memory, stats, window, served_window,
  dead, learned, served, id_times = unpack(KEYS)

local entries = next_list()
local labels, label_deltas, label_names = next_list(), next_list(), next_list()
local cells, cell_deltas = next_list(), next_list()
local pruned, pruned_counts = next_list(), next_list()
local bands, band_moments = next_list(), next_list() -- a band may come twice: added, then removed
local memory_keys, memory_values = next_list(), next_list()
local totals, outcomes = next_list(), next_list()
local ids, records = next_list(), next_list()
local consumed, consumed_records = next_list(), next_list()

-- Check.

local revision, head = unpack(redis.call('HMGET', meta, 'revision', 'head'))
if revision ~= options.revision then return 'spec' end

-- XACK ignores who owns an entry, and so does this: the first to commit it wins.
if #entries > 0 then
  local from = options.head and '-' or entries[1]
  local pending = redis.call('XPENDING', events, 'trainers', from, entries[#entries], #entries)
  local oldest = true
  for i, id in ipairs(entries) do
    oldest = oldest and pending[i] and pending[i][1] == id
    if not oldest then
      -- After a rollback, a trainer can be handed an entry that it still has in memory.
      local again = i > 1 and not id_before(entries[i - 1], id)
      if again or #redis.call('XPENDING', events, 'trainers', id, id, 1) == 0 then return 'pending' end
    end
  end
  if options.head and not (oldest and head == options.head) then return 'order' end
end

-- Neither a key of another type nor the ACL may stop the writes half way.
local function require_writable(keys, kind, ...)
  for _, key in ipairs(keys) do
    local found = redis.call('TYPE', key)['ok']
    if found ~= 'none' and found ~= kind then
      error({err = 'WRONGTYPE ' .. key .. ' holds a ' .. found .. ', not a ' .. kind})
    end
  end
  for _, command in ipairs(redis.acl_check_cmd and {...} or {}) do
    if not redis.acl_check_cmd(command[1], keys[1], unpack(command, 2)) then
      error({err = 'NOPERM this user may not run ' .. command[1] .. ' on ' .. keys[1]})
    end
  end
end
require_writable({meta, classes, names, counts, moments, memory, stats, learned, served}, 'hash',
  {'HSET', 0, 0}, {'HDEL', 0}, {'HINCRBY', 0, 0})
require_writable({changes, dead}, 'stream', {'XADD', '*', 0, 0}, {'XTRIM', 'MINID', 0})
require_writable({window, served_window}, 'string', {'APPEND', 0}, {'GETRANGE', 0, 0}, {'SET', 0})
require_writable({id_times}, 'zset',
  {'ZADD', 0, 0}, {'ZCOUNT', 0, 0}, {'ZCARD'}, {'ZRANGE', 0, 0}, {'ZREMRANGEBYRANK', 0, 0})

-- Work out every cell's new value. Zero or '' deletes it.

local function read(key, fields)
  local values, n = {}, 0
  in_steps(fields, function(...)
    for i, value in ipairs(redis.call('HMGET', key, ...)) do values[n + i] = value end
    n = n + select('#', ...)
  end)
  return values
end

local new = {classes = {}, names = {}, moments = {}, memory = {}}

local room, arrivals = options.max_classes - redis.call('HLEN', classes), 0
for i, old in ipairs(read(classes, labels)) do
  local n = math.max((old or 0) + label_deltas[i], 0)
  new.classes[labels[i]] = whole(n)
  if n == 0 then
    new.names[labels[i]] = ''
  elseif not old then
    new.names[labels[i]], arrivals = label_names[i], arrivals + 1
  end
end
if arrivals > 0 and arrivals > room then return 'classes' end

-- The counts are most of the work, so they stay in arrays, and as strings.
local values, format, byte, MINUS = read(counts, cells), string.format, string.byte, 45
for i = 1, #cells do
  local n = values[i] and format('%d', values[i] + cell_deltas[i]) or cell_deltas[i]
  -- A row that is taken out may have had its cells pruned since, hence the floor.
  values[i] = byte(n) == MINUS and '0' or n
end

-- A cell that has changed since the trainer found it rare is spared.
local removed = 0
for i, old in ipairs(read(counts, pruned)) do
  if old == pruned_counts[i] then
    table.insert(cells, pruned[i])
    table.insert(values, '0')
    removed = removed + 1
  end
end

-- Chan's formula, as in Moments.merge.
local function merge(one, other)
  local function numbers(text)
    local n, mean, m2 = string.match(text, '(%S+) (%S+) (%S+)')
    return tonumber(n) or 0, tonumber(mean), tonumber(m2)
  end
  local n_one, mean_one, m2_one = numbers(one)
  local n_other, mean_other, m2_other = numbers(other)
  local n = n_one + n_other
  if n <= 0 then return '' end
  if n_one == 0 then return other end
  local gap = mean_other - mean_one
  local m2 = m2_one + m2_other + gap * gap * n_one * n_other / n
  if n == 1 or m2 < m2_one * 1e-13 then m2 = 0 end
  return string.format('%d %.17g %.17g', n, mean_one + gap * n_other / n, m2)
end
for i, old in ipairs(read(moments, bands)) do
  new.moments[bands[i]] = merge(new.moments[bands[i]] or old or '', band_moments[i])
end

for i, key in ipairs(memory_keys) do new.memory[key] = memory_values[i] end

-- A request that came since the trainer read its id keeps its record.
local answered = {}
for i, record in ipairs(read(served, consumed)) do
  if record == consumed_records[i] then answered[#answered + 1] = consumed[i] end
end

-- Write. Once a script has written, Redis lets it finish even at maxmemory, and XACK needs none.

in_steps(#entries > 0 and entries or {'0-1'}, function(...) redis.call('XACK', events, 'trainers', ...) end)

local function store(key, fields, contents, nothing)
  local kept, n, gone = {}, 0, {}
  for i = 1, #fields do
    if contents[i] == nothing then
      gone[#gone + 1] = fields[i]
    else
      kept[n + 1], kept[n + 2], n = fields[i], contents[i], n + 2
    end
  end
  call_with('HSET', key, kept)
  call_with('HDEL', key, gone)
end

store(counts, cells, values, '0')
local changed = #cells > 0
for name, key in pairs({classes = classes, names = names, moments = moments, memory = memory}) do
  local fields, contents = {}, {}
  for field, content in pairs(new[name]) do
    fields[#fields + 1], contents[#contents + 1], changed = field, content, true
  end
  store(key, fields, contents, name == 'classes' and '0' or '')
end
-- With ids the head moves on every commit, so that it vouches for their records too.
if changed or options.head then
  log_change(meta, changes, 'cells', -- a cell's name is JSON already
    '[' .. cjson.encode(new) .. ',[' .. table.concat(cells, ',') .. '],[' .. table.concat(values, ',') .. ']]')
end

for i = 1, #totals, 2 do redis.call('HINCRBY', stats, totals[i], totals[i + 1]) end
if removed > 0 then redis.call('HINCRBY', stats, 'pruned', removed) end

for i, key in ipairs({window, served_window}) do
  if outcomes[i] ~= '' and redis.call('APPEND', key, outcomes[i]) > 2 * options.window_bytes then
    redis.call('SET', key, redis.call('GETRANGE', key, -options.window_bytes, -1))
  end
end

while cursor < #ARGV do -- the remaining lists are dead letters
  redis.call('XADD', dead, 'MAXLEN', options.dead_letters, '*', unpack(next_list()))
end

if #ids > 0 or #answered > 0 then
  local fields = {}
  for i, id in ipairs(ids) do fields[2 * i - 1], fields[2 * i] = id, records[i] end
  call_with('HSET', learned, fields)
  call_with('HDEL', served, answered)
  touch_ids(ids, id_times, learned, served, stats)
end

return 'ok'
