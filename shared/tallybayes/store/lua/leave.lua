-- A worker that stops signs off. If it still holds entries, they stay for a peer to take over.
--
-- KEYS     stream, workers
-- options  group, consumer

local stream, workers = unpack(KEYS)
redis.call('ZREM', workers, options.group .. ' ' .. options.consumer)
if groups_of(stream)[options.group]
  and #redis.call('XPENDING', stream, options.group, '-', '+', 1, options.consumer) == 0 then
  redis.call('XGROUP', 'DELCONSUMER', stream, options.group, options.consumer)
end
