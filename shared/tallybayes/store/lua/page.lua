-- One page of an index. Only reads.
--
-- uses     paging
-- KEYS     <the index and its parts>
-- options  those of read_page

return {read_page(options)}
