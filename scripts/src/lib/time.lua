-- Lua's own conversion rounds to 14 digits, and '%d' overflows on a 32-bit
-- server. Adding zero turns -0 into 0.
local function int(n) return string.format('%.0f', n + 0) end

-- The server's time in milliseconds, read once so that a call agrees with itself.
local clock
local function now()
  if not clock then
    local time = redis.call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end
