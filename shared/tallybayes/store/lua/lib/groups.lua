-- A stream's consumer groups by name, each with `floor`: it has acknowledged all below that id.
local function groups_of(stream)
  local groups = {}
  if not exists(stream) then return groups end
  for _, flat in ipairs(call('XINFO', 'GROUPS', stream)) do
    local group = as_map(flat)
    group.delivered = group['last-delivered-id']
    local ms, sequence = string.match(group.delivered, '(%d+)-(%d+)')
    group.floor = ms .. '-' .. whole(math.min(sequence + 1, 2 ^ 53))
    if group.pending > 0 then
      local oldest = call('XPENDING', stream, group.name, '-', '+', 1)[1][1]
      if id_before(oldest, group.floor) then group.floor = oldest end
    end
    groups[group.name] = group
  end
  return groups
end
