-- One page of the deferred events. Only reads.
--
-- uses     paging
-- KEYS     deferred, deferred_order
-- options  those of read_deferred

return read_deferred(options)
