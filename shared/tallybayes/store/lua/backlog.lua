-- How far a group has come in a stream. Only reads.
--
-- uses     clock, groups, reading
-- KEYS     <the stream>
-- options  group; those of read_entries, to count unread entries when Redis has lost track of them
-- returns  time in ms, entries unread, entries pending, the oldest id of either ('' if none),
--          the name of another group that is further behind ('' if none), and the last id read

local stream = KEYS[1]
local groups = groups_of(stream)
local group = groups[options.group] or {pending = 0, floor = '0-0', delivered = '0-0'}
local length = call('XLEN', stream)

local start = '(' .. group.delivered
local first = call('XRANGE', stream, start, '+', 'COUNT', 1)[1]
local unread = first and math.max(math.min(group.lag or length, length - group.pending), 1) or 0
if first and not group.lag and options.count then
  -- Redis 7.0 forgets the lag at a restart. If there is too much to count, the bound above must do.
  local entries, more = read_entries(stream, start)
  if more == 0 then unread = #entries end
end

local behind, floor = '', group.floor
for name, other in pairs(groups) do
  if length > 0 and id_before(other.floor, floor) then behind, floor = name, other.floor end
end

local oldest = group.pending > 0 and group.floor or first and first[1] or ''
return {math.floor(now_us() / 1000), unread, group.pending, oldest, behind, group.delivered}
