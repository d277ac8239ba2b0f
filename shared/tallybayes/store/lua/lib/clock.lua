local function now_us()
  local time = call('TIME')
  return time[1] * 1000000 + time[2]
end
