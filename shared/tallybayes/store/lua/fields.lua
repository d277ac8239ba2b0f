-- The values that some names have in several hashes, up to a size. Only reads.
--
-- KEYS     <the hashes>
-- options  prefixes (for each hash, what its fields have before the name), bytes
-- lists    the names
-- returns  how many names it has dealt with, and for each hash the places and values that it found

local STEP = 16 -- names; one read passes its size by at most so many

local names, found, present, room, done = next_list(), {}, {}, options.bytes, 0
for k, target in ipairs(KEYS) do found[k], present[k] = {}, exists(target) end

while done < #names and room > 0 do
  local count = math.min(STEP, #names - done)
  for k, target in ipairs(KEYS) do
    if present[k] then
      local fields, list, prefix = {}, found[k], options.prefixes[k]
      for i = 1, count do fields[i] = prefix .. names[done + i] end
      for i, value in ipairs(call('HMGET', target, unpack(fields))) do
        if value then list[#list + 1], list[#list + 2], room = done + i - 1, value, room - #value end
      end
    end
  end
  done = done + count
end
return {done, found}
