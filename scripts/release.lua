-- Gives up a lock, or a place in its queue, and hands the lock to whoever is next.
--
-- KEYS  key [queue]
-- ARGV  token [option value]... [also token...]
--
--   keep MS   leave the lock taken, by a marker that nobody owns, for MS
--   also      one more lock for each further token; KEYS repeats for each
--
-- Reply, or with "also" a list of them:
--   1          released
--   {1, 0, 1}  released, but the hold had been revoked
--   0          the token did not hold the lock

local option, tokens = {}, {ARGV[1]}
for i = 2, #ARGV, 2 do
  if ARGV[i] == 'also' then
    tokens = {ARGV[1], unpack(ARGV, i + 1)}
    break
  end
  option[ARGV[i]] = ARGV[i + 1]
end
local keys_each = #KEYS / #tokens
if (keys_each ~= 1 and keys_each ~= 2) or not ARGV[1] then
  return redis.error_reply('ERR usage: release key , token')
end

-- The usual case: mutexes that their tokens hold, and that nobody waits for.
if not option.keep and keys_each == 2 then
  local keys, queues, replies = {}, {}, {}
  for i = 1, #tokens do keys[i], queues[i] = KEYS[2 * i - 1], KEYS[2 * i] end
  if redis.call('EXISTS', unpack(queues)) == 0 then
    for i, owner in ipairs(redis.call('MGET', unpack(keys))) do
      if owner ~= tokens[i] then break end
      replies[i] = 1
    end
  end
  if #replies == #tokens then
    redis.call('DEL', unpack(keys))
    return #tokens == 1 and 1 or replies
  end
end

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

local REVOKED, COOLING = 'watchlock:revoked:', 'watchlock:cooling:'

local function let_go(lock, holder, token)
  if option.keep then
    swap(lock, holder, COOLING .. token, now() + option.keep)
  elseif lock.size then
    remove_share(lock, holder)
    save_shares(lock)
  else
    redis.call('DEL', lock.key)
    lock.free, lock.owner = true, nil
  end
end

local function leave_queue(queue, token)
  local index = score(queue, INDEX .. token)
  if index then
    redis.call('ZREMRANGEBYSCORE', queue, int(-index), int(-index))
    redis.call('ZREM', queue, INDEX .. token)
  end
end

local function serve_queue(lock, queue, token, released)
  if not released then leave_queue(queue, token) end
  local first = hand_off(lock, queue)
  if first and option.keep then tell(first, 'retry') end -- to learn the new expiry
end

local function release(key, queue, token)
  local lock, reply = look(key), 0
  if holds(lock, token) then
    let_go(lock, token, token)
    reply = 1
  elseif holds(lock, REVOKED .. token) then
    let_go(lock, REVOKED .. token, token)
    reply = {1, 0, 1}
  end
  -- The release stands even if the queue cannot be served, as happens while a
  -- slot migrates. The waiters' own calls then serve it, or report why not.
  if queue then pcall(serve_queue, lock, queue, token, reply == 1) end
  return reply
end

local replies = {}
for i, token in ipairs(tokens) do
  local at = (i - 1) * keys_each
  replies[i] = release(KEYS[at + 1], keys_each > 1 and KEYS[at + 2], token)
end
return #tokens == 1 and replies[1] or replies
