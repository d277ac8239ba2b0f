-- About how many bytes those entries take in a reply.
local function bytes_of(entries)
  local bytes = 0
  for i = 1, #entries do
    local fields = entries[i][2] or {}
    for j = 1, #fields do bytes = bytes + #fields[j] + 20 end
  end
  return bytes
end
