-- Acknowledges requests and delivers their replies, each at most once.
--
-- KEYS     requests, predictions, the reply lists, then with ids: id_times, learned, served, stats
-- options  with ids: remember_us, max_ids
-- lists    for each request: its entry id, the position of its reply's key (0 for no reply),
--          the reply, then each of its rows' id and served record

local requests, predictions = KEYS[1], KEYS[2]
local id_times, learned, served, stats = unpack(KEYS, math.max(#KEYS - 3, 1))
local ids = {}

while cursor < #ARGV do
  local request = next_list()
  local entry, key, reply = request[1], KEYS[tonumber(request[2])], request[3]
  -- XACK comes first: after it, Redis lets the script finish even at maxmemory.
  if redis.call('XACK', requests, 'predictors', entry) == 1 then
    for i = 4, #request, 2 do
      -- A record starts with its request's entry id, and the later request wins.
      local old = redis.call('HGET', served, request[i])
      if not (old and id_before(entry, old)) then
        redis.call('HSET', served, request[i], request[i + 1])
        ids[#ids + 1] = request[i]
      end
    end
    if key == predictions then
      redis.call('XADD', key, 'MAXLEN', 10000, '*', 'request', entry, 'reply', reply)
    elseif key and type(redis.pcall('RPUSH', key, reply)) == 'number' then
      redis.call('EXPIRE', key, 60)
    end
  end
end

if #ids > 0 then
  redis.call('HINCRBY', stats, 'served', #ids)
  touch_ids(ids, id_times, learned, served, stats)
end
