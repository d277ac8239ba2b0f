-- A worker that stops signs off. If it has pending entries, they stay for a peer to claim.
--
-- uses     groups
-- KEYS     <the stream>, workers, paused
-- options  group, consumer

local stream, group, consumer = KEYS[1], options.group, options.consumer
check_before_writing({workers = 'zset', paused = 'hash'})
local holds_nothing = groups_of(stream)[group] and #call('XPENDING', stream, group, '-', '+', 1, consumer) == 0
call('ZREM', key.workers, group .. ' ' .. consumer)
call('HDEL', key.paused, group .. ' ' .. consumer)
if holds_nothing then call('XGROUP', 'DELCONSUMER', stream, group, consumer) end
