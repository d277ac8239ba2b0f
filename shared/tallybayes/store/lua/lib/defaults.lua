-- Default labels. `meta` holds a cursor into `id_times`: no id before it awaits a label. It is
-- void once the revision changes, since an import brings ids with earlier times.
-- KEYS     meta, id_times, learned, served, deferred_ids

local function defaults_cursor()
  local revision, stored = unpack(call('HMGET', key.meta, 'revision', 'defaults_cursor'))
  local of_revision, time = string.match(stored or '', '(%S+) (%S+)')
  return of_revision == revision and time or '0', revision
end

-- The record of a forgotten id is a msgpack array that starts with nil.
local function awaits_label(id)
  if call('HEXISTS', key.served, id) == 0 or call('HEXISTS', key.deferred_ids, id) == 1 then return false end
  local learned = call('HGET', key.learned, id)
  return not learned or string.byte(learned, 2) == 192
end

-- The ids that were last written by that time and await a label, and whether there may be more.
local function ids_due(until_us, most)
  local from, revision = defaults_cursor()
  local page = call('ZRANGE', key.id_times, from, whole(until_us), 'BYSCORE', 'LIMIT', 0, 2000, 'WITHSCORES')
  local due, reached = {}, #page < 4000 and whole(until_us) or page[#page]
  for i = 1, #page, 2 do
    if awaits_label(page[i]) then
      if #due == 0 then reached = page[i + 1] end
      due[#due + 1] = page[i]
      if #due == most then break end
    end
  end
  if tonumber(reached) > tonumber(from) then
    call('HSET', key.meta, 'defaults_cursor', revision .. ' ' .. whole(reached))
  end
  return due, #due == most or #page == 4000
end
