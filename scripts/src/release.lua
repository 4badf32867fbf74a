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

--include lib/common.lua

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
