-- The review queue, `review`, is an index: what is stored for an id decides whether it is there.
-- KEYS     review, id_times, learned, served, deferred_ids

-- The time and the letter of a served record, if its answer asks for a label. See `audits.QUEUED`.
local function asks_for_label(record) return string.match(record, '^(%d+)%-%d+,([ipaur])') end

-- A learned record is a msgpack array that starts with the label: nil or empty if there is none.
local function lacks_label(id)
  local label = string.byte(call('HGET', key.learned, id) or '', 2)
  return (not label or label == 192 or label == 160) and call('HEXISTS', key.deferred_ids, id) == 0
end

-- Call it once the ids' records and times are written.
local function update_queue(ids)
  if #ids == 0 then return end
  call_with('ZREM', key.review, ids)
  in_steps(exists(key.served) and ids or {}, function(...)
    local some = {...}
    for i, record in ipairs(call('HMGET', key.served, ...)) do
      local served_ms, letter = asks_for_label(record or '')
      if letter and lacks_label(some[i]) then
        -- A row that comes back goes by its request. Other times keep the order within a request.
        local time = letter == 'r' and served_ms ~= '0' and served_ms * 1000
          or call('ZSCORE', key.id_times, some[i])
        call('ZADD', key.review, whole(time), some[i])
      end
    end
  end)
end

