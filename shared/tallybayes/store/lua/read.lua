-- Reads entries, up to a count and a size. XREADGROUP alone can bound only the count,
-- and a small entry says nothing of the next one's size.
--
-- uses     sizes
-- KEYS     <the stream>
-- options  count, bytes, group, consumer, after ('>' for new entries, '0' for its pending
--          ones). With no group it only looks, from that start of a range
-- returns  the entries, and 1 if more may be waiting

local STEP = 4 -- so one read passes its size by at most four of the largest entries

local function read_step(after, count)
  if not options.group then return call('XRANGE', KEYS[1], after, '+', 'COUNT', count) end
  local reply = call('XREADGROUP', 'GROUP', options.group, options.consumer, 'COUNT', count, 'STREAMS', KEYS[1], after)
  return reply and reply[1] and reply[1][2] or {}
end

local entries, n, room, after = {}, 0, options.bytes, options.after
while n < options.count and room > 0 do
  local wanted = math.min(STEP, options.count - n)
  local page = read_step(after, wanted)
  for i = 1, #page do entries[n + i] = page[i] end
  n, room = n + #page, room - bytes_of(page)
  if #page < wanted then return {entries, 0} end
  if after ~= '>' then after = (options.group and '' or '(') .. entries[n][1] end
end
return {entries, 1}
