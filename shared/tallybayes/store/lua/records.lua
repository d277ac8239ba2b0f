-- What is stored for the first of some ids, up to a size. Only reads.
--
-- KEYS     learned, served, history, deferred_ids
-- options  bytes
-- lists    the ids
-- returns  how many ids it has dealt with, and for each hash the places and values that it found

local STEP = 16 -- ids; one read passes its size by at most so many

local ids, found, present, room, done = next_list(), {}, {}, options.bytes, 0
for k, target in ipairs(KEYS) do found[k], present[k] = {}, exists(target) end

while done < #ids and room > 0 do
  local count = math.min(STEP, #ids - done)
  for k, target in ipairs(KEYS) do
    local fields, list, prefix = {}, found[k], target == key.history and 'i' or ''
    for i = 1, present[k] and count or 0 do fields[i] = prefix .. ids[done + i] end
    for i, value in ipairs(present[k] and call('HMGET', target, unpack(fields)) or {}) do
      if value then list[#list + 1], list[#list + 2], room = done + i - 1, value, room - #value end
    end
  end
  done = done + count
end
return {done, found}
