-- How a commit's values join the stored ones: a function for each rule in snapshot/parts.py.

local GONE = ''

local function read(target, fields)
  local values, n = {}, 0
  in_steps(fields, function(...)
    for i, value in ipairs(call('HMGET', target, ...)) do values[n + i] = value end
    n = n + select('#', ...)
  end)
  return values
end

-- These only read. Each gives the fields' new values: GONE to delete one, false to leave it.
local new_values = {}

function new_values.overwrite(_, _, values) return values end

function new_values.add(target, fields, amounts)
  local values = read(target, fields)
  for i = 1, #fields do
    local n = (values[i] or 0) + amounts[i]
    values[i] = n > 0 and whole(n) or GONE
  end
  return values
end

-- A field that has changed since the trainer read it is spared.
function new_values.remove_unchanged(target, fields, as_read)
  local values = read(target, fields)
  for i = 1, #fields do values[i] = values[i] == as_read[i] and GONE end
  return values
end

-- These write, and cannot fail once `check_before_writing` has passed.
local write = {}

local function write_hash(target, fields, values)
  local kept, n, gone = {}, 0, {}
  for i = 1, #fields do
    if values[i] == GONE then
      gone[#gone + 1] = fields[i]
    elseif values[i] then
      kept[n + 1], kept[n + 2], n = fields[i], values[i], n + 2
    end
  end
  call_with('HSET', target, kept)
  call_with('HDEL', target, gone)
end

function write.increment(target, fields, amounts)
  for i, field in ipairs(fields) do call('HINCRBY', target, field, amounts[i]) end
end

-- The one field is the number of bytes to keep. Up to twice that is held, so that cuts are rare.
function write.append(target, fields, values)
  if call('APPEND', target, values[1]) > 2 * fields[1] then
    call('SET', target, call('GETRANGE', target, -fields[1], -1))
  end
end

function write.fill(target, fields, values)
  for i, field in ipairs(fields) do
    if call('HEXISTS', target, field) == 0 then call('HSET', target, field, values[i]) end
  end
end

-- Takes out the records that have one of those keys in bytes 9 to 16. A value is a record's size.
function write.strike(target, keys, sizes)
  local data, size, struck, kept = call('GETRANGE', target, 0, -1), tonumber(sizes[1]), {}, {}
  for _, each in ipairs(keys) do struck[each] = true end
  for at = 1, #data, size do
    if not struck[string.sub(data, at + 8, at + 15)] then kept[#kept + 1] = string.sub(data, at, at + size - 1) end
  end
  if #kept * size < #data then call('SET', target, table.concat(kept)) end
end

function write.score(target, members, scores)
  for i, member in ipairs(members) do
    if scores[i] == GONE then call('ZREM', target, member) else call('ZADD', target, scores[i], member) end
  end
end
