-- The members of an index that were written after a time, oldest first, up to a count and a size.
-- Each row is the member, its time, then its value in each of the parts, or false.
-- Also returns whether there are more. Members that share a time are never parted.
-- page  index, parts (each a name and a type), after_us, count, bytes
local function read_page(page)
  local SPARE = 100
  local flat = call('ZRANGE', key[page.index], '(' .. page.after_us, '+inf', 'BYSCORE',
    'LIMIT', 0, page.count + SPARE, 'WITHSCORES')
  local rows, room = {}, page.bytes
  for i = 1, #flat, 2 do
    if (#rows >= page.count or room <= 0) and flat[i + 1] ~= flat[i - 1] then return rows, true end
    local row = {flat[i], flat[i + 1]}
    for j, part in ipairs(page.parts) do
      row[j + 2] = part[2] == 'zset' and call('ZSCORE', key[part[1]], flat[i])
        or part[2] == 'hash' and call('HGET', key[part[1]], flat[i])
      room = room - #(row[j + 2] or '')
    end
    rows[#rows + 1] = row
  end
  return rows, #rows == page.count + SPARE
end
