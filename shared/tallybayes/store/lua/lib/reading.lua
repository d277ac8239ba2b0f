-- A stream's entries, up to a count and a size, and 1 if more may be waiting. XREADGROUP alone can
-- bound only the count, and a small entry says nothing of the next one's size.
-- With no group it only looks, and `after` is the start of a range.
-- options  count, bytes, consumer
local function read_entries(stream, after, group)
  local STEP = 4 -- so one read passes its size by at most four of the largest entries
  local entries, n, room = {}, 0, options.bytes
  while n < options.count and room > 0 do
    local wanted, page = math.min(STEP, options.count - n), nil
    if group then
      local reply = call('XREADGROUP', 'GROUP', group, options.consumer, 'COUNT', wanted, 'STREAMS', stream, after)
      page = reply and reply[1] and reply[1][2] or {}
    else
      page = call('XRANGE', stream, after, '+', 'COUNT', wanted)
    end
    for i = 1, #page do
      local fields = page[i][2] or {}
      for j = 1, #fields do room = room - #fields[j] - 20 end
      entries[n + i] = page[i]
    end
    n = n + #page
    if #page < wanted then return entries, 0 end
    if after ~= '>' then after = (group and '' or '(') .. entries[n][1] end
  end
  return entries, 1
end
