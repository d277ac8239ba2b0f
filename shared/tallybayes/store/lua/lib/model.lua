-- What making a model, replacing it and migrating it share.
-- uses     groups
-- KEYS     meta, changes, events, requests
-- options  format, spec, token

local function create_groups()
  for stream, group in pairs({[key.events] = 'trainers', [key.requests] = 'predictors'}) do
    if not groups_of(stream)[group] then
      call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
      call('HSET', key.meta, 'progress_' .. group, '{"done":[["0-0","0-0"]],"trusted":"0-0"}') -- see progress.lua
    end
  end
end

-- The new head follows from no logged change, so every replica reloads. An empty model is at
-- position 0, and a checkpoint that no log led to at 1.
local function start_log(position)
  call('UNLINK', key.changes)
  call('HSET', key.meta, 'format', options.format, 'spec', options.spec,
    'revision', options.token, 'head', options.token, 'offset', position)
end
