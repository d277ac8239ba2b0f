-- Moves dead letters back to the events, each at most once.
--
-- KEYS     dead, events
-- lists    for each letter: its id in `dead`, then the fields of the event
-- returns  how many it moved

local dead, events = unpack(KEYS)
local moved = 0
while cursor < #ARGV do
  local letter = next_list()
  if #redis.call('XRANGE', dead, letter[1], letter[1]) == 1 then
    redis.call('XADD', events, '*', unpack(letter, 2))
    moved = moved + redis.call('XDEL', dead, letter[1])
  end
end
return moved
