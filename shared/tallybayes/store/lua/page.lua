-- One page of an index. Only reads.
--
-- uses     paging
-- KEYS     <the index and its parts>
-- options  those of read_page
-- returns  the rows, and 1 if there are more

local rows, more = read_page(options)
return {rows, more and 1 or 0}
