-- Puts a page of ids in the review queue, after an install or a migration has left it empty.
--
-- uses     paging, review
-- KEYS     meta
-- options  those of read_page, but for after_us
-- returns  1 if there are more

options.after_us = call('HGET', key.meta, 'reindex_after')
if not options.after_us then return 0 end
check_before_writing({review = 'zset'})

local ids, rows, more = {}, read_page(options)
for _, row in ipairs(rows) do ids[#ids + 1] = asks_for_label(row[3] or '') and row[1] or nil end
call('HDEL', key.meta, 'reindex_after') -- at maxmemory, this lets the rest run
update_queue(ids)
if more then call('HSET', key.meta, 'reindex_after', rows[#rows][2]) end
return more and 1 or 0
