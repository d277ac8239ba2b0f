-- Reads entries, up to a count and a size.
--
-- uses     reading
-- KEYS     <the stream>
-- options  group, after ('>' for new entries, '0' for pending ones), and those of read_entries

return {read_entries(KEYS[1], options.after, options.group)}
