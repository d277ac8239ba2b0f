-- The log of deltas. An entry's id is its position: the bytes logged so far, where each entry
-- counts for 4,096 more than it has, since even a small one takes time to apply.
-- A script that calls more than log_change also needs the keys checkpoint and segments.
-- KEYS     meta, changes

-- options  token
local function log_change(kind, body)
  local head, offset = unpack(call('HMGET', key.meta, 'head', 'offset'))
  offset = whole(offset + #body + 4096)
  call('XADD', key.changes, offset .. '-0', 'after', head, 'token', options.token, kind, body)
  call('HSET', key.meta, 'head', options.token, 'offset', offset)
  return offset
end

-- The position up to which every segment includes the log.
local function folded() return tonumber(call('ZRANGE', key.segments, 0, 0, 'WITHSCORES')[2] or 0) end

local function trim_log(position) call('XTRIM', key.changes, 'MINID', whole(position + 1)) end

-- Trims what has been folded, and gives the position up to which a fold is due, or 0.
-- options  log_bytes (so short a log is not worth folding), log_share (of the checkpoint's
--          size, past which it is), log_grace_ms, erase_after_ms
local function maintain_log(now)
  local offset, folded_at, erased = unpack(call('HMGET', key.meta, 'offset', 'folded_at', 'erased'))
  local position, age = folded(), now - (folded_at or 0)
  if age >= options.log_grace_ms then trim_log(position) end
  if tonumber(erased or 0) > position and age >= options.erase_after_ms then return offset + 0 end
  if offset - position <= options.log_bytes then return 0 end
  local bytes = 0
  for _, name in ipairs(call('ZRANGE', key.segments, 0, -1)) do
    bytes = bytes + call('HSTRLEN', key.checkpoint, name)
  end
  return offset - position > options.log_share * bytes and offset + 0 or 0
end
