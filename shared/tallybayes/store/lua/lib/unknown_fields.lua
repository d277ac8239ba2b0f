-- Counts the fields that rows have and the spec lacks.
--
-- KEYS     unknown_fields
-- options  unknown_fields (the rows of each name, at most `kept_fields` of them), kept_fields

local function note_unknown_fields()
  for name, rows in pairs(options.unknown_fields) do call('ZINCRBY', key.unknown_fields, rows, name) end
  -- Half go at once, so that a new name has time to gather a count among one-off names.
  if call('ZCARD', key.unknown_fields) > 2 * options.kept_fields then
    call('ZREMRANGEBYRANK', key.unknown_fields, 0, -options.kept_fields - 1)
  end
end
