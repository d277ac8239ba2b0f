-- The last step of an export: all that its paging has not read, at one instant. Only reads.
--
-- uses     paging
-- KEYS     <every stored part>, meta, changes
-- options  position (in the change log), pages (for read_page), deferred (for read_deferred),
--          whole (parts, by name and type)
-- returns  nil if an index has over a page left; else the head, the changes, the whole parts,
--          for each index its last rows and the time of its oldest member, and a page of deferred events

local tails, parts = {}, {}
for i, page in ipairs(options.pages) do
  local rows, more = read_page(page)
  if more then return nil end
  tails[i] = {rows, call('ZRANGE', key[page.index], 0, 0, 'WITHSCORES')[2] or false}
end
for i, part in ipairs(options.whole) do
  parts[i] = part[2] == 'hash' and call('HGETALL', key[part[1]]) or call('GETRANGE', key[part[1]], 0, -1)
end
return {call('HGET', key.meta, 'head'), call('XRANGE', key.changes, '(' .. options.position, '+'), parts, tails,
  read_deferred(options.deferred)}
