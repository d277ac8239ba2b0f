-- The model's record of the entries that it has dealt with, kept in `meta`. An operator can
-- destroy or move a consumer group, so the group cannot be that record.
--
-- `done` lists ranges of entry ids, {first, last}, in order. The first range starts at 0-0.
-- `slices` has, for each entry that is committed in part, how many of its rows are.
--
-- Trainers record every acknowledgement. Predictors record none, so their group is taken at its word
-- about all that it has delivered, up to `trusted`. So, once, is a group that has no such record yet.
-- uses     groups
-- KEYS     meta

local function any_entry(stream, after, before)
  return id_before(after, before) and #call('XRANGE', stream, '(' .. after, '(' .. before, 'COUNT', 1) > 0
end

-- Joins ranges that touch or overlap, or that have no entry between them.
local function join_ranges(stream, group, ranges)
  table.sort(ranges, function(one, other) return id_before(one[1], other[1]) end)
  local joined = {ranges[1]}
  for i = 2, #ranges do
    local previous, first, last = joined[#joined], unpack(ranges[i])
    -- XPENDING comes first, since it finds the usual gap without copying an entry.
    if id_before(previous[2], first) and (#call('XPENDING', stream, group, previous[2], first, 1) > 0
        or any_entry(stream, previous[2], first)) then
      joined[#joined + 1] = ranges[i]
    elseif id_before(previous[2], last) then
      previous[2] = last
    end
  end
  return joined
end

-- Counts as done what the group has acknowledged, up to its oldest pending entry.
local function trust_group(stream, group, progress)
  local last = id_before(group.delivered, progress.trusted) and group.delivered or progress.trusted
  if group.pending > 0 and not id_before(last, group.floor) then
    local entry = call('XREVRANGE', stream, '(' .. group.floor, '-', 'COUNT', 1)[1]
    last = entry and entry[1] or '0-0'
  end
  if id_before(progress.done[1][2], last) then progress.done[1][2] = last end
end

local function load_progress(stream, name)
  local stored = cjson.decode(call('HGET', key.meta, 'progress_' .. name) or '{}')
  local progress = {done = stored.done or {{'0-0', '0-0'}}, trusted = stored.trusted or '0-0', slices = stored.slices or {}}
  local is_partial = name ~= 'trainers' or not stored.trusted
  local group = (is_partial or id_before(progress.done[1][2], progress.trusted)) and groups_of(stream)[name]
  if group then
    if is_partial and id_before(progress.trusted, group.delivered) then progress.trusted = group.delivered end
    trust_group(stream, group, progress)
  end
  return progress
end

-- A stream that was deleted and made again may use lower ids, and then the record is void.
local function drop_if_stream_is_new(stream, progress)
  local newest = exists(stream) and as_map(call('XINFO', 'STREAM', stream))['last-generated-id'] or '0-0'
  if id_before(newest or '0-0', progress.done[#progress.done][2]) then
    progress.done, progress.trusted, progress.slices = {{'0-0', '0-0'}}, '0-0', {}
  end
end

local function save_progress(stream, name, progress)
  progress.done = join_ranges(stream, name, progress.done)
  for id in pairs(progress.slices) do -- of entries that were deleted before their last slice
    if not id_before(progress.done[1][2], id) then progress.slices[id] = nil end
  end
  progress.slices = next(progress.slices) and progress.slices or nil
  local field, text = 'progress_' .. name, cjson.encode(progress)
  if call('HGET', key.meta, field) ~= text then call('HSET', key.meta, field, text) end
end
