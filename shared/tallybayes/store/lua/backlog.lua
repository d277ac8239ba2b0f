-- How far a group has come in a stream. Only reads.
--
-- uses     clock, groups
-- KEYS     <the stream>
-- options  group, count (whether to count unread entries when Redis has lost track of them)
-- returns  time in ms, entries unread, entries pending, the oldest id of either ('' if none),
--          the name of another group that is further behind ('' if none), and the last id read

local stream = KEYS[1]
local groups = groups_of(stream)
local group = groups[options.group] or {pending = 0, floor = '0-0', delivered = '0-0'}
local length = call('XLEN', stream)

local function after(id, how_many) return call('XRANGE', stream, '(' .. id, '+', 'COUNT', how_many) end

local first = after(group.delivered, 1)[1]
local unread = first and math.max(math.min(group.lag or length, length - group.pending), 1) or 0
if first and not group.lag and options.count then
  -- Redis 7.0 forgets the lag at a restart. Past this much work, the bound above must do.
  local counted, work, last = 1, 0, first[1]
  while work < 5000 do
    local page = after(last, 10)
    if #page == 0 then unread = counted break end
    counted, last = counted + #page, page[#page][1]
    for _, entry in ipairs(page) do work = work + 1 + #entry[2][#entry[2]] / 1000 end
  end
end

local behind, floor = '', group.floor
for name, other in pairs(groups) do
  if length > 0 and id_before(other.floor, floor) then behind, floor = name, other.floor end
end

local oldest = group.pending > 0 and group.floor or first and first[1] or ''
return {math.floor(now_us() / 1000), unread, group.pending, oldest, behind, group.delivered}
