-- How many new entries a plain XREADGROUP may take without reading too many bytes. That costs
-- Redis about half of what read.lua does, since no entry has to pass back through a script.
--
-- uses     clock, groups, reading
-- KEYS     <the stream>, workers
-- options  group, consumer, count (the most that is wanted), bytes (as for read.lua),
--          short_stream (the bytes of a stream so short that any read of it is safe), alive_ms
-- returns  the count, or 0 if it cannot tell

local stream = KEYS[1]

-- Measuring a stream takes time in proportion to its length, and not every server allows it.
local function is_short()
  if call('XLEN', stream) * 100 > options.short_stream then return false end
  local bytes = redis.pcall('MEMORY', 'USAGE', stream, 'SAMPLES', 0)
  return type(bytes) == 'number' and bytes <= options.short_stream
end

-- Another consumer could take the entries that were looked at, and leave larger ones.
local function is_alone()
  local since = whole(math.floor(now_us() / 1000) - options.alive_ms)
  for _, worker in ipairs(call('ZRANGE', key.workers, since, '+inf', 'BYSCORE')) do
    local group, consumer = string.match(worker, '(%S+) (.*)')
    if group == options.group and consumer ~= options.consumer then return false end
  end
  return true
end

local group = groups_of(stream)[options.group]
if not group then return 0 end
if group.lag and is_short() then return math.min(group.lag, options.count) end
return is_alone() and #read_entries(stream, '(' .. group.delivered) or 0
