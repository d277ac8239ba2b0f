-- Names the consumer group that keeps `predictions` from being trimmed. Only reads.
--
-- uses     predictions
-- KEYS     predictions
-- returns  its name, or '' if there is none

local _, slowest = surplus_predictions()
return slowest and slowest.name or ''
