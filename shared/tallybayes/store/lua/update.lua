-- Replaces a model's spec, and tells the replicas through the change log.
--
-- KEYS     meta, changes
-- options  revision (the one that was checked against), spec, token, log_bytes, log_entries
-- returns  1, or 0 if the spec has changed since it was read

local meta, changes = unpack(KEYS)
if redis.call('HGET', meta, 'revision') ~= options.revision then return 0 end
redis.call('HSET', meta, 'spec', options.spec, 'revision', options.token)
log_change(meta, changes, 'spec', options.spec)
return 1
