-- A page of the review queue. A reviewer gets rows that no other has reserved, and reserves them.
--
-- KEYS     review, served, reserved
-- options  limit, bytes, reviewer (false, or a name with no space), reserved_s
-- lists    nothing, or the time and the id of the row to start after; nothing, or the one id to give
-- returns  the queue's length, each row's id, time and served record, and 1 if more rows follow

local after, only, length = next_list(), next_list()[1], call('ZCARD', key.review)
local rank, stop = 0, length
if only then
  rank = call('ZRANK', key.review, only) or length
  stop = math.min(rank + 1, length)
elseif after[1] and tonumber(call('ZSCORE', key.review, after[2]) or -1) == tonumber(after[1]) then
  rank = call('ZRANK', key.review, after[2]) + 1
elseif after[1] then
  rank = call('ZCOUNT', key.review, '-inf', '(' .. after[1])
end

-- `reserved` holds "reviewer id", by the second at which that ends.
local reviewer, taken, now = options.reviewer, {}, nil
if reviewer then
  now = tonumber(call('TIME')[1])
  call('ZREMRANGEBYSCORE', key.reserved, '-inf', now)
  for _, member in ipairs(call('ZRANGE', key.reserved, 0, -1)) do
    local holder, id = string.match(member, '^(%S+) (.*)$')
    if holder == reviewer then call('ZREM', key.reserved, member) else taken[id] = true end
  end
end

local rows, room = {}, options.bytes
while rank < stop and #rows < options.limit and room > 0 do
  local id, time = unpack(call('ZRANGE', key.review, rank, rank, 'WITHSCORES'))
  rank = rank + 1
  if not taken[id] then
    local record = call('HGET', key.served, id)
    rows[#rows + 1], room = {id, whole(time), record}, room - #record
    if reviewer then call('ZADD', key.reserved, now + options.reserved_s, reviewer .. ' ' .. id) end
  end
end
if reviewer then call('EXPIRE', key.reserved, options.reserved_s) end
return {length, rows, rank < length and 1 or 0}
