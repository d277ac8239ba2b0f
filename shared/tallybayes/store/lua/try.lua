-- Counts an attempt at an entry that may be killing workers.
--
-- KEYS     stream, tries
-- options  tag
-- returns  the attempts so far, this one included

local stream, tries = unpack(KEYS)
redis.call('XACK', stream, '', '0-1') -- at maxmemory, this lets the rest run
local count = redis.call('HINCRBY', tries, options.tag, 1)
redis.call('EXPIRE', tries, 86400)
return count
