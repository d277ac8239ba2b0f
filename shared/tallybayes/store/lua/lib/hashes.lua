-- A hash's values for those fields, with false for each that it lacks.
local function read_hash(target, fields)
  local values, n = {}, 0
  in_steps(fields, function(...)
    for i, value in ipairs(call('HMGET', target, ...)) do values[n + i] = value end
    n = n + select('#', ...)
  end)
  return values
end

-- An empty value deletes its field, and false leaves it as it is.
local function write_hash(target, fields, values)
  local kept, n, gone = {}, 0, {}
  for i = 1, #fields do
    if values[i] == '' then
      gone[#gone + 1] = fields[i]
    elseif values[i] then
      kept[n + 1], kept[n + 2], n = fields[i], values[i], n + 2
    end
  end
  call_with('HSET', target, kept)
  call_with('HDEL', target, gone)
end
