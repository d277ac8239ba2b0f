-- Moves a dead letter back to the events. Returns 0 if it has gone already.
--
-- KEYS     dead, events
-- lists    its id in `dead`, then the fields of the event

check_before_writing({dead = 'stream', events = 'stream'})
local letter = next_list()
if #call('XRANGE', key.dead, letter[1], letter[1]) == 0 then return 0 end
call('XADD', key.events, '*', unpack(letter, 2))
return call('XDEL', key.dead, letter[1])
