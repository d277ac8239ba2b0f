-- Creates a model, with its streams and their groups.
--
-- uses     groups
-- KEYS     <every stored part>, changes, meta, events, requests
-- options  format, spec, token
-- returns  1 if it stored the spec, 0 if a model was there already

check_before_writing({meta = 'hash', events = 'stream', requests = 'stream'})
if exists(key.meta) then return 0 end

for stream, group in pairs({[key.events] = 'trainers', [key.requests] = 'predictors'}) do
  if not groups_of(stream)[group] then
    call('XGROUP', 'CREATE', stream, group, '0', 'MKSTREAM')
    call('HSET', key.meta, 'progress_' .. group, NO_PROGRESS)
  end
end
call('UNLINK', unpack(KEYS, 1, #KEYS - 3))
-- The new head follows from no logged change, so every replica reloads.
call('HSET', key.meta, 'format', options.format, 'spec', options.spec,
  'revision', options.token, 'head', options.token, 'offset', 0)
return 1
