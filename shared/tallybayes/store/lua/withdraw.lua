-- Deletes a request whose caller has given up, unless a predictor has been handed it.
--
-- uses     groups
-- KEYS     requests
-- lists    the entry's id
-- returns  0 if the request stays because this user may not delete it, or else 1

local entry, group = next_list()[1], groups_of(key.requests).predictors
if group and not id_before(group.delivered, entry) then return 1 end
if redis.acl_check_cmd and not redis.acl_check_cmd('XDEL', key.requests, entry) then return 0 end
call('XDEL', key.requests, entry)
return 1
