-- Writing and trimming the history. rows/history.py has the form of a record.
-- uses     clock, hashes
-- KEYS     history, history_times, history_stats
-- options  history_us, max_history

local HISTORY_TYPES = {history = 'hash', history_times = 'zset', history_stats = 'hash'}

local function rows_in(record) return record and tonumber(string.match(record, '^%d+ (%d+)')) or 0 end

-- Drops the oldest records that are past either limit, but never so many that Redis is held long.
local function trim_history(records, bytes)
  local excess = (call('HGET', key.history_stats, 'rows') or 0) - options.max_history
  -- The records of forgotten and undone ids hold no rows, and need a bound too.
  local surplus = call('ZCARD', key.history_times) - 2 * options.max_history
  local expiry, names, rows, from, page, at = now_us() - options.history_us, {}, 0, nil, {}, 1
  while #names < records + 2000 and bytes > -2 ^ 22 do
    if at > #page then
      page, at = call('ZRANGE', key.history_times, #names, 2 * #names, 'WITHSCORES'), 1
    end
    local name, time = page[at], tonumber(page[at + 1])
    if not name or (rows >= excess and #names >= surplus and time >= expiry) then break end
    local record = call('HGET', key.history, name)
    if rows_in(record) > 0 then rows, from = rows + rows_in(record), time + 1 end
    names[#names + 1], bytes, at = name, bytes - #(record or ''), at + 2
  end
  if #names == 0 then return end
  call_with('HDEL', key.history, names)
  call('ZREMRANGEBYRANK', key.history_times, 0, #names - 1)
  if from then
    call('HINCRBY', key.history_stats, 'rows', whole(-rows))
    call('HSET', key.history_stats, 'from_us', whole(from))
  end
end

-- Stamps the records with the time, and moves them to the end of the index.
local function write_history(names, records)
  local now, rows, bytes, scored = now_us(), 0, 0, {}
  local first = math.max(now, (call('ZRANGE', key.history_times, -1, -1, 'WITHSCORES')[2] or 0) + 1)
  local stamp = whole(now) .. ' '
  for i, old in ipairs(read_hash(key.history, names)) do
    rows, bytes = rows + string.match(records[i], '^%d+') - rows_in(old), bytes + #records[i]
    records[i], scored[2 * i - 1], scored[2 * i] = stamp .. records[i], whole(first + i - 1), names[i]
  end
  write_hash(key.history, names, records)
  call_with('ZADD', key.history_times, scored)
  call('HINCRBY', key.history_stats, 'rows', whole(rows))
  trim_history(#names, bytes)
end

-- Rewrites records where they are in the index, unless they have been trimmed meanwhile.
local function edit_history(names, records)
  local rows = 0
  for i, old in ipairs(read_hash(key.history, names)) do
    records[i] = old and records[i]
    rows = rows + rows_in(records[i]) - rows_in(old)
  end
  write_hash(key.history, names, records)
  call('HINCRBY', key.history_stats, 'rows', whole(rows))
  call('HINCRBY', key.history_stats, 'edits', 1)
end
