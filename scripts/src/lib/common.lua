-- BEGIN COMMON: a script cannot include another, so acquire.lua and
-- release.lua both carry this section. A test keeps the two copies equal.

-- An exclusive lock is a string whose value is the holder's token.
-- A shared lock is a sorted set of tokens, scored by expiry. Its other members
-- hold a number each, negated to keep them apart from the holders.
local SIZE, USED, WEIGHT = 'watchlock:size', 'watchlock:used', 'watchlock:weight:'
local EXCLUSIVE, UNLIMITED = -1, 0 -- any other size is a semaphore's

-- A queue is a sorted set with two members for each waiter: its place, scored
-- by arrival, and INDEX .. token, scored by the negated arrival.
local INDEX = '?'
local PLACE = '^(%d+) (%-?%d+) (%d+) (%S+) (%S+) (.*)$'
local PLACES_PER_CALL = 200 -- so that one call never stalls the server

-- Lua's own conversion rounds to 14 digits.
local function int(n) return string.format('%d', n) end

local clock
local function now()
  if not clock then
    local time = redis.call('TIME')
    clock = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return clock
end

local function score(key, member)
  local value = redis.call('ZSCORE', key, member)
  return value and tonumber(value)
end

local function holds(lock, token)
  if lock.size then return (score(lock.key, token) or 0) > 0 end
  return lock.owner == token
end

local function fits(lock, size, weight)
  return lock.free or (lock.size == size and (size == UNLIMITED or lock.used + weight <= size))
end

local function add_share(lock, token, weight, expiry)
  redis.call('ZADD', lock.key, int(expiry), token)
  if weight > 1 then redis.call('ZADD', lock.key, int(-weight), WEIGHT .. token) end
  lock.used = lock.used + weight
end

local function remove_share(lock, token)
  local weight = -(score(lock.key, WEIGHT .. token) or -1)
  redis.call('ZREM', lock.key, token, WEIGHT .. token)
  lock.used = lock.used - weight
  return weight
end

-- Makes a shared lock last exactly as long as its last holder.
local function save_shares(lock)
  if lock.used > 0 then
    redis.call('ZADD', lock.key, int(-lock.size), SIZE, int(-lock.used), USED)
    local last = redis.call('ZRANGE', lock.key, -1, -1, 'WITHSCORES')
    redis.call('PEXPIREAT', lock.key, int(tonumber(last[2])))
    if redis.call('EXISTS', lock.key) == 1 then return end -- an expiry that has come deletes it
  else
    redis.call('DEL', lock.key)
  end
  lock.free, lock.size = true, nil
end

-- Reads the lock at key and drops its lapsed shares. The result has free set,
-- or owner, or size and used; with none of them it is somebody's data.
local function look(key)
  local kind = redis.call('TYPE', key).ok
  local lock = {key = key, free = kind == 'none'}
  if kind == 'string' then
    lock.owner = redis.call('GET', key)
  elseif kind == 'zset' and score(key, SIZE) then
    lock.size, lock.used = -score(key, SIZE), -score(key, USED)
    local lapsed = redis.call('ZRANGEBYSCORE', key, '(0', '(' .. int(now()))
    for _, token in ipairs(lapsed) do remove_share(lock, token) end
    if #lapsed > 0 then save_shares(lock) end
  end
  return lock
end

local function grant(lock, token, size, weight, expiry)
  if lock.free and size ~= EXCLUSIVE then lock.size, lock.used = size, 0 end
  lock.free = false
  if size == EXCLUSIVE then
    redis.call('SET', lock.key, token, 'PXAT', int(expiry))
    lock.owner = token
  else
    add_share(lock, token, weight, expiry)
    save_shares(lock)
  end
end

-- Puts new where old was, with no moment in between at which the lock is free.
local function swap(lock, old, new, expiry)
  if lock.size then
    add_share(lock, new, remove_share(lock, old), expiry)
    save_shares(lock)
  else
    redis.call('PEXPIREAT', lock.key, int(expiry)) -- first, as it lets SET run at maxmemory
    redis.call('SET', lock.key, new, 'PXAT', int(expiry))
    lock.owner = new
  end
end

local function first_waiter(queue)
  local place = redis.call('ZRANGEBYSCORE', queue, '(0', '+inf', 'LIMIT', 0, 1)[1]
  if not place then return nil end
  local expiry, size, weight, channel, note, token = string.match(place, PLACE)
  return {place = place, expiry = tonumber(expiry), size = tonumber(size),
    weight = tonumber(weight), channel = channel, note = note, token = token}
end

-- Waiters also poll, so a message that the ACL refuses is no failure.
local function tell(waiter, news)
  redis.pcall('PUBLISH', waiter.channel, news .. ' ' .. waiter.note)
end

-- Gives the lock to waiters in order of arrival for as long as they fit, each
-- for what remains of its place. Returns the waiter that it stopped at, if any.
local function hand_off(lock, queue, caller)
  for _ = 1, PLACES_PER_CALL do
    local waiter = first_waiter(queue)
    if not waiter then return nil end
    if waiter.expiry > now() and not holds(lock, waiter.token) then
      if not fits(lock, waiter.size, waiter.weight) then return waiter end
      grant(lock, waiter.token, waiter.size, waiter.weight, waiter.expiry)
      if waiter.token ~= caller then tell(waiter, 'granted') end
    end
    redis.call('ZREM', queue, waiter.place, INDEX .. waiter.token)
    if lock.owner == waiter.token then return nil end -- nobody else can fit
  end
  local waiter = first_waiter(queue)
  if waiter then tell(waiter, 'retry') end -- its call carries on from here
  return waiter
end

-- END COMMON
