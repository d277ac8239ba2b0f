-- Copies the names of the first and last deferred events to `meta`, where a producer's `wait`
-- may read them. Returns how many there are.
-- KEYS     meta, deferred_order
local function note_deferred_span()
  local count = call('ZCARD', key.deferred_order)
  if count == 0 then
    call('HDEL', key.meta, 'deferred_span')
  else
    local function at(rank) return call('ZRANGE', key.deferred_order, rank, rank)[1] end
    call('HSET', key.meta, 'deferred_span', at(0) .. ' ' .. at(-1))
  end
  return count
end
