-- Records that a worker has paused the model, for `status`. The record lapses unless it is renewed.
--
-- uses     clock
-- KEYS     paused, meta
-- options  worker, reason, seconds

check_before_writing({paused = 'hash'})
if not exists(key.meta) then return nil end
call('HDEL', key.paused, '') -- at maxmemory, this lets the rest run
call('HSET', key.paused, options.worker, whole(now_us() / 1000000 + options.seconds) .. ' ' .. options.reason)
call('EXPIRE', key.paused, options.seconds)
