-- Creates a model, with its streams and their groups. Returns 0 if one was there already.
--
-- uses     model
-- KEYS     <every stored part>

check_before_writing({meta = 'hash', events = 'stream', requests = 'stream'})
if exists(key.meta) then return 0 end
create_groups()
call('UNLINK', unpack(KEYS, 1, #KEYS - 4)) -- the parts, which come before the library's keys
start_log(0)
return 1
