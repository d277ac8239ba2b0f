-- Replaces a model's spec, and tells the replicas through the change log.
--
-- uses     clock, log
-- KEYS     classes, history, history_times, history_stats
-- options  revision (the one that was checked against), format, spec, had_history, has_history,
--          and those of log_change
-- returns  1, or 0 if the spec has changed since it was read

if call('HGET', key.meta, 'revision') ~= options.revision then return 0 end
check_before_writing({changes = 'stream', history_stats = 'hash'})
call('HSET', key.meta, 'format', options.format, 'spec', options.spec, 'revision', options.token)
log_change('spec', options.spec)
if options.had_history ~= options.has_history then
  -- A history that is not kept up would miss forgets, so it goes at once.
  call('UNLINK', key.history, key.history_times, key.history_stats)
  if options.has_history and exists(key.classes) then
    call('HSET', key.history_stats, 'from_us', whole(now_us()))
  end
end
return 1
