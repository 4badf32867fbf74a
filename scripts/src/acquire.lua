-- Takes a lock, or a place in its queue.
--
-- KEYS  key [queue [fence]]
-- ARGV  token ttl_ms [option value]... [also token...]
--
--   size N     share the lock: N permits in all, or 0 for any number of readers
--   weight N   take N permits (default 1)
--   wait MS    if refused, join the queue, or keep the place there, for MS
--   channel C  where to publish "granted NOTE" or "retry NOTE" for this waiter
--   note NOTE  what to echo there; like the channel, it has no white space
--   from OLD   succeed only by taking over from the holder OLD
--   floor N    make the fence at least N
--   also       one more lock for each further token; KEYS repeats for each
--
-- Reply, or with "also" a list of them:
--   1                       acquired
--   {1, fence, again}       acquired; again is 1 if the token held it already
--   0                       refused
--   {0, retry_ms, arrival}  refused; something lapses in retry_ms (-1: nothing
--                           will), and arrival orders the waiters (0: not queued)

local option, tokens = {}, {ARGV[1]}
for i = 3, #ARGV, 2 do
  if ARGV[i] == 'also' then
    tokens = {ARGV[1], unpack(ARGV, i + 1)}
    break
  end
  option[ARGV[i]] = ARGV[i + 1]
end
local keys_each = #KEYS / #tokens
if (keys_each ~= 1 and keys_each ~= 2 and keys_each ~= 3) or (ARGV[1] or '') == ''
    or not string.find(ARGV[2] or '', '^[1-9]%d*$') then
  return redis.error_reply('ERR usage: acquire key , token ttl_ms (a positive integer)')
end
local ttl, replies = tonumber(ARGV[2]), {}

-- The usual case: plain mutexes that nobody holds or waits for.
if not next(option) and keys_each == 2 then
  local queues, taken = {}, 0
  for i = 1, #tokens do queues[i] = KEYS[2 * i] end
  if redis.call('EXISTS', unpack(queues)) == 0 then
    for i = 1, #tokens do
      -- At maxmemory this fails even on a held key, which deserves a better answer.
      local set = redis.pcall('SET', KEYS[2 * i - 1], tokens[i], 'NX', 'PX', ARGV[2])
      if set and set.ok then replies[i], taken = 1, taken + 1 end
    end
  end
  if taken == #tokens then return taken == 1 and 1 or replies end
end

--include lib/common.lua

local FENCE_KEPT_MS = 600000
local size, weight = tonumber(option.size or EXCLUSIVE), tonumber(option.weight or 1)

-- The clock keeps the fence rising when the counter has expired or been lost.
local function next_fence(counter)
  local time = redis.call('TIME')
  local last = tonumber(redis.call('GET', counter) or 0)
  local fence = math.max(last + 1, time[1] * 1000000 + time[2], tonumber(option.floor or 0))
  redis.call('SET', counter, int(fence), 'PXAT', int(math.floor(fence / 1000) + FENCE_KEPT_MS))
  return fence
end

local function acquired(counter, again)
  if not counter and not again then return 1 end
  return {1, counter and next_fence(counter) or 0, again and 1 or 0}
end

-- Gives token the hold of old, never for less time than old was promised.
-- It always writes, or a WAIT that follows would acknowledge nothing.
local function take_over(lock, old, token)
  local expiry
  if lock.size then
    expiry = score(lock.key, old)
  else
    local left = redis.call('PTTL', lock.key)
    if left < 0 and option.from then -- a foreign holder that counts on no expiry
      return redis.call('SET', lock.key, token)
    end
    clock = nil -- read after PTTL, so that the sum errs on the late side
    expiry = now() + left
  end
  swap(lock, old, token, math.max(expiry, now() + ttl))
end

local function take_place(queue, token)
  local wait = tonumber(option.wait)
  local place = table.concat({int(now() + wait), int(size), int(weight),
    option.channel or '-', option.note or '-', token}, ' ')
  if select(6, string.match(place, PLACE)) ~= token then
    error('channel and note must not be empty or contain white space')
  end
  local arrival = -(score(queue, INDEX .. token) or 0)
  if arrival > 0 then
    redis.call('ZREMRANGEBYSCORE', queue, int(arrival), int(arrival))
  else -- a new queue counts from the clock, to come after waiters who have yet to hear of a grant
    arrival = tonumber(redis.call('ZRANGE', queue, -1, -1, 'WITHSCORES')[2] or now() * 1000) + 1
  end
  redis.call('ZADD', queue, int(arrival), place, int(-arrival), INDEX .. token)
  if redis.call('PTTL', queue) < wait then redis.call('PEXPIRE', queue, int(wait)) end
  return arrival
end

-- The time until a holder or the first waiter lapses, which nobody announces.
local function next_lapse(lock, first, token)
  local left
  if lock.size then
    local soonest = redis.call('ZRANGEBYSCORE', lock.key, '(0', '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    left = tonumber(soonest[2]) - now()
  else
    left = math.max(redis.call('PTTL', lock.key), -1)
  end
  if first and first.token ~= token and (left < 0 or first.expiry - now() < left) then
    left = math.max(first.expiry - now(), 0)
  end
  return left
end

local function acquire(key, queue, counter, token)
  local lock = look(key)
  if holds(lock, token) then -- a resent request, or a waiter that was handed the lock
    take_over(lock, token, token)
    return acquired(counter, true)
  end
  if option.from then
    if not holds(lock, option.from) then return 0 end
    take_over(lock, option.from, token)
    return acquired(counter)
  end
  if lock.size and size ~= EXCLUSIVE and size ~= lock.size then
    return redis.error_reply('WRONGSIZE the key is in use with size ' .. int(lock.size) ..
      ', not ' .. int(size) .. ' (0 stands for a read-write lock)')
  end

  local first = queue and hand_off(lock, queue, token)
  if holds(lock, token) then
    take_over(lock, token, token)
    return acquired(counter)
  end
  if not first and fits(lock, size, weight) then
    grant(lock, token, size, weight, now() + ttl)
    return acquired(counter)
  end
  if not queue then return 0 end
  return {0, next_lapse(lock, first, token), option.wait and take_place(queue, token) or 0}
end

for i, token in ipairs(tokens) do
  local at = (i - 1) * keys_each
  replies[i] = replies[i]
    or acquire(KEYS[at + 1], keys_each > 1 and KEYS[at + 2], keys_each > 2 and KEYS[at + 3], token)
end
return #tokens == 1 and replies[1] or replies
