-- The queue's key also holds two kinds of note, at scores that no waiter's index
-- has: who watches the lock, by expiry; and when each holder that had to wait got
-- it. While there are any, GUARD has score 0, so that the highest score is never
-- negative. Earlier scripts count arrivals on from it.
local WATCHER, WATCHERS = '!', 2 ^ 44 -- the prefix, and what is added to the time before it is negated
local STARTED, STARTS = '@', 2 ^ 46
local GUARD = 'watchlock:notes'

-- Makes the queue's key, if it exists, last for at least ms.
local function keep_queue(queue, ms)
  if redis.call('PTTL', queue) < ms then redis.call('PEXPIRE', queue, int(ms)) end
end

local function write_note(queue, member, base, time) redis.call('ZADD', queue, int(-(base + time)), member, '0', GUARD) end

local function forget_starts(queue) redis.call('ZREMRANGEBYSCORE', queue, int(-2 * STARTS), int(-STARTS)) end
