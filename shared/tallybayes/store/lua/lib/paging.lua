-- The members of an index that were written after a time, oldest first, up to a count and a size.
-- Each row is the member, its time, then its value in each of the parts, or false.
-- Also returns whether there are more. Members that share a time are never parted.
-- page  index, parts, after_us, count, bytes
local function read_page(page)
  local SPARE = 100
  local flat = call('ZRANGE', key[page.index], '(' .. page.after_us, '+inf', 'BYSCORE',
    'LIMIT', 0, page.count + SPARE, 'WITHSCORES')
  local rows, room = {}, page.bytes
  for i = 1, #flat, 2 do
    if (#rows >= page.count or room <= 0) and flat[i + 1] ~= flat[i - 1] then return rows, true end
    local row = {flat[i], flat[i + 1]}
    for j, part in ipairs(page.parts) do
      row[j + 2] = call('HGET', key[part], flat[i])
      room = room - #(row[j + 2] or '')
    end
    rows[#rows + 1] = row
  end
  return rows, #rows == page.count + SPARE
end

-- The deferred events after a name, up to a count and a size. Returns how many come before them,
-- the first name of all, their records, and 1 if there are more.
-- page  after, count, bytes
local function read_deferred(page)
  local before, records, room = (call('ZRANK', key.deferred_order, page.after) or -1) + 1, {}, page.bytes
  local names = call('ZRANGE', key.deferred_order, before, before + page.count)
  while #records < math.min(#names, page.count) and room > 0 do
    records[#records + 1] = call('HGET', key.deferred, names[#records + 1])
    room = room - #records[#records]
  end
  return {before, call('ZRANGE', key.deferred_order, 0, 0)[1] or '', records, #records < #names and 1 or 0}
end
