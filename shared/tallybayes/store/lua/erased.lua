-- Trims the log up to the last forget, if the checkpoint includes it.
--
-- uses     log
-- KEYS     meta, changes, segments
-- returns  the position of that forget, and the position up to which the log is folded

local erased, position = tonumber(call('HGET', key.meta, 'erased') or 0), folded()
if erased > 0 then trim_log(math.min(erased, position)) end
return {erased, position}
