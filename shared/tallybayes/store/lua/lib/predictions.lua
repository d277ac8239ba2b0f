-- `predictions` keeps its newest replies, and any that a consumer group has not acknowledged.
-- uses     groups
-- KEYS     predictions

local KEPT_PREDICTIONS = 10000

-- How many replies there are beyond those kept; and, if any, the group that is furthest behind.
local function surplus_predictions()
  local surplus, slowest = call('XLEN', key.predictions) - KEPT_PREDICTIONS, nil
  for _, group in pairs(surplus > 0 and groups_of(key.predictions) or {}) do
    if not slowest or id_before(group.floor, slowest.floor) then slowest = group end
  end
  return surplus, slowest
end

local function trim_predictions()
  local surplus, slowest = surplus_predictions()
  if slowest then
    -- No command trims by length and by id at once. This takes whole nodes, within both bounds,
    -- so that at most one node's entries are copied in order to count the rest.
    surplus = surplus - call('XTRIM', key.predictions, 'MINID', '~', slowest.floor, 'LIMIT', surplus)
    surplus = surplus > 0 and #call('XRANGE', key.predictions, '-', '(' .. slowest.floor, 'COUNT', surplus) or 0
  end
  if surplus > 0 then call('XTRIM', key.predictions, 'MAXLEN', call('XLEN', key.predictions) - surplus) end
end
