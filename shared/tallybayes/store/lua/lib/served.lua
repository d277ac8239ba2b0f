-- What an answer leaves behind, where the spec has ids or has answers checked.
-- uses     ids, review

local RECENT = 400 -- past this, both recent counts are halved

local requeued = {} -- the ids that may join or leave the review queue

local function store_records(entry, request, ids)
  for i = 5, #request, 2 do
    -- A record starts with its request's entry id, and the later request wins.
    local old = call('HGET', key.served, request[i])
    if not (old and id_before(entry, old)) then
      call('HSET', key.served, request[i], request[i + 1])
      ids[#ids + 1] = request[i]
      if old or asks_for_label(request[i + 1]) then requeued[#requeued + 1] = request[i] end
    end
  end
end

local function note_statuses(letters)
  if call('APPEND', key.statuses, letters) > 2 * options.window then
    call('SET', key.statuses, call('GETRANGE', key.statuses, -options.window, -1))
  end
  local _, audits = string.gsub(letters, 'a', '')
  if audits > 0 then call('HINCRBY', key.stats, 'audits_asked', audits) end

  -- The answers whose labels are expected. Labels from before cannot count for them.
  local _, new = string.gsub(letters, string.char(options.expected), '')
  if new == 0 then return end
  local recent = call('HMGET', key.stats, 'recent_audits_asked', 'recent_audits_returned')
  local asked = tonumber(recent[1] or 0)
  local returned = math.min(tonumber(recent[2] or 0), asked)
  local scale = asked > RECENT and 0.5 or 1
  call('HSET', key.stats, 'recent_audits_asked', whole(asked * scale + new), 'recent_audits_returned', whole(returned * scale))
end

local function count_served(ids, answered)
  call('HINCRBY', key.stats, 'served', answered)
  touch_ids(ids)
  update_queue(requeued)
end
