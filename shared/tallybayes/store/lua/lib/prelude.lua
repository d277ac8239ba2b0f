-- Put in front of every script.
--
-- A script's header is read when it is loaded. The line `uses` names its libraries in lib/, and the
-- line `KEYS` names its keys, which are one model's; those in <angle brackets> come from the caller.
-- ARGV[1] is a JSON object of options. Lists follow, each after its length.
-- Redis never undoes a script's writes, so a script calls `check_before_writing` first.

local options = cjson.decode(ARGV[1])
local cursor = 1

-- `key.meta` is the model's key of that name. It must also be in KEYS.
local stem = string.match(KEYS[1], '^.*}:')
local key = setmetatable({}, {__index = function(_, name) return stem .. name end})

local function next_list()
  local list, length = {}, tonumber(ARGV[cursor + 1])
  for i = 1, length do list[i] = ARGV[cursor + 1 + i] end
  cursor = cursor + 1 + length
  return list
end

-- Redis does not always say which command of a script it refused.
local function call(command, ...)
  local reply = redis.pcall(command, ...)
  if type(reply) == 'table' and reply.err then
    error({err = reply.err .. ' (the command was ' .. command .. ')'})
  end
  return reply
end

-- `unpack` fails past 7,999 values. The step is even, to keep pairs together.
local function in_steps(items, action)
  for first = 1, #items, 2000 do action(unpack(items, first, math.min(first + 1999, #items))) end
end

local function call_with(command, target, items)
  in_steps(items, function(...) call(command, target, ...) end)
end

local function whole(number) return string.format('%d', number) end

local function as_map(flat)
  local map = {}
  for i = 1, #flat, 2 do map[flat[i]] = flat[i + 1] end
  return map
end

local function exists(target) return call('EXISTS', target) == 1 end

-- Compared as text, since a Lua number cannot hold every entry id.
local function id_before(one, other)
  local a, a_sequence = string.match(one, '^(%d+)-(%d+)')
  local b, b_sequence = string.match(other, '^(%d+)-(%d+)')
  if a == b then a, b = a_sequence, b_sequence end
  return #a < #b or (#a == #b and a < b)
end

-- Fails unless each key named in `types` is absent, or of that type.
local function check_types(types)
  for name, wanted in pairs(types) do
    local found = call('TYPE', key[name])['ok']
    if found ~= 'none' and found ~= wanted then
      error({err = 'WRONGTYPE ' .. key[name] .. ' holds a ' .. found .. ', not a ' .. wanted})
    end
  end
end

-- Also fails unless this user may run every command in the script.
local function check_before_writing(types)
  for _, sample in ipairs(redis.acl_check_cmd and sample_calls(KEYS[1]) or {}) do
    local known, allowed = pcall(redis.acl_check_cmd, unpack(sample, 2))
    if not (known and allowed) then error({err = 'NOPERM this user may not run ' .. sample[1]}) end
  end
  check_types(types)
end
