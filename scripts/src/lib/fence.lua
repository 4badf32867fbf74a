local FENCE_KEPT_MS = 600000

-- The clock keeps the fence rising when the counter has expired or been lost.
local function next_fence(counter)
  local time = redis.call('TIME')
  local last = tonumber(redis.call('GET', counter) or 0)
  local fence = math.max(last + 1, time[1] * 1000000 + time[2], args.floor or 0)
  redis.call('SET', counter, int(fence), 'PXAT', int(math.floor(fence / 1000) + FENCE_KEPT_MS))
  return fence
end
