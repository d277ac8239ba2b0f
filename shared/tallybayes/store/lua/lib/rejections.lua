-- Adds to the trace of rejections, which producers read. `records` holds, for each record, the
-- milliseconds of the newest entry that it names, then its JSON.
--
-- No record has an id before those milliseconds, so a producer reads from its first entry on.
-- Producers may also write to this key, so a failure here must not stop the commit.
-- KEYS     reply:/rejections
local function trace_rejections(records)
  for i = 1, #records, 2 do
    local function add(id)
      call('XADD', key['reply:/rejections'], 'MAXLEN', options.trace_records, id, 'rows', records[i + 1])
    end
    if not pcall(add, records[i] .. '-*') then pcall(add, '*') end
  end
end
