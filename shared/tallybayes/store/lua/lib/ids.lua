local ID_TYPES = {id_times = 'zset', learned = 'hash', served = 'hash', stats = 'hash', deferred_ids = 'hash', review = 'zset'}

-- Notes a write to those ids, and evicts the oldest that are past `remember` or `max_ids`.
-- uses     clock, defaults
-- KEYS     meta, id_times, learned, served, deferred_ids, review, stats
-- options  remember_us, max_ids, default_after_us (if the model has a default label)
local function touch_ids(ids)
  local now, scored = now_us(), {}
  -- Times only rise, or a reader that pages through them could pass one by.
  local newest = #ids > 0 and call('ZRANGE', key.id_times, -1, -1, 'WITHSCORES')[2] or 0
  local start = math.max(now - #ids, math.min(newest + 0, now + 1e6))
  for i, id in ipairs(ids) do scored[2 * i - 1], scored[2 * i] = whole(start + i), id end
  call_with('ZADD', key.id_times, scored)

  local expiry = now - options.remember_us
  -- An id outlives `remember` for as long as no trainer has come to give it its default label.
  if options.default_after_us then expiry = math.min(expiry, defaults_cursor() - 1) end
  local expired = call('ZCOUNT', key.id_times, '-inf', whole(expiry))
  local excess = math.min(math.max(expired, call('ZCARD', key.id_times) - options.max_ids), #ids + 5000)
  if excess <= 0 then return end

  local oldest, early = call('ZRANGE', key.id_times, 0, excess - 1), 0
  for i = expired + 1, options.default_after_us and #oldest or 0 do
    if awaits_label(oldest[i]) then early = early + 1 end
  end
  call_with('HDEL', key.learned, oldest)
  call_with('HDEL', key.served, oldest)
  call_with('ZREM', key.review, oldest)
  call('ZREMRANGEBYRANK', key.id_times, 0, excess - 1)
  call('HINCRBY', key.stats, 'evicted', excess)
  if early > 0 then call('HINCRBY', key.stats, 'evicted_early', early) end
end
