-- Finds the served ids whose time for a label is up. Only the commit of their labels ends that.
--
-- uses     defaults
-- KEYS     meta
-- options  until_us, most
-- returns  the ids, and 1 if there may be more

check_before_writing({meta = 'hash'})
if not exists(key.meta) then return {{}, 0} end
call('HDEL', key.meta, '') -- at maxmemory, this lets the rest run
local due, more = ids_due(tonumber(options.until_us), options.most)
return {due, more and 1 or 0}
