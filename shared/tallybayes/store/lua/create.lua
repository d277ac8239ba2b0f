-- Creates a model, perhaps from staged keys, and makes sure that its streams and groups exist.
--
-- KEYS     meta, changes, events, requests, then pairs of a state key and its staged contents
-- options  format, spec, token, replace, staged (for each pair, whether it has contents)
-- returns  1 if it stored the spec, 0 if a model was there already

local meta, changes, events, requests = unpack(KEYS)
ensure_group(events, 'trainers')
ensure_group(requests, 'predictors')
if exists(meta) and not options.replace then return 0 end

for i = 5, #KEYS, 2 do
  if exists(KEYS[i + 1]) ~= options.staged[(i - 3) / 2] then
    return redis.error_reply('ERR the staged copy expired before it was complete')
  end
end

-- The new head follows from no logged change, so every replica reloads.
redis.call('HSET', meta, 'format', options.format, 'spec', options.spec,
  'revision', options.token, 'head', options.token, 'offset', 0)
redis.call('UNLINK', changes)
for i = 5, #KEYS, 2 do
  redis.call('UNLINK', KEYS[i])
  if exists(KEYS[i + 1]) then
    redis.call('RENAME', KEYS[i + 1], KEYS[i])
    redis.call('PERSIST', KEYS[i])
  end
end
return 1
