-- The review queue, `review`, is an index: what is stored for an id decides whether it is there.
-- uses     hashes
-- KEYS     review, id_times, learned, served, deferred_ids

-- The time and the letter of a served record, if its answer asks for a label. See `cutoff.QUEUED`.
local function asks_for_label(record) return string.match(record, '^(%d+)%-%d+,([ipaur])') end

-- A learned record is a msgpack array that starts with the label: nil or empty if there is none.
local function lacks_label(id)
  local label = string.byte(call('HGET', key.learned, id) or '', 2)
  return (not label or label == 192 or label == 160) and call('HEXISTS', key.deferred_ids, id) == 0
end

-- Call it once the ids' records and times are written.
local function update_queue(ids)
  if exists(key.review) then call_with('ZREM', key.review, ids) end
  for i, record in ipairs(#ids > 0 and exists(key.served) and read_hash(key.served, ids) or {}) do
    local served_ms, letter = asks_for_label(record or '')
    if letter and lacks_label(ids[i]) then
      -- A row that comes back goes by its request. Other times keep the order within a request.
      local time = letter == 'r' and served_ms ~= '0' and served_ms * 1000 or call('ZSCORE', key.id_times, ids[i])
      call('ZADD', key.review, whole(time), ids[i])
    end
  end
end
