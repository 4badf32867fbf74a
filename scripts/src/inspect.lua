-- Describes a lock and its queue, changing nothing.
--
-- KEYS  key [queue]
--
-- Reply: {type, pttl, now_ms, content, places}
--   content  for a string of at most 1100 bytes, {value}; for a shared lock,
--            {member, score, ...}; for anything else, {}
--   places   the queue's places, in order of arrival

local key, queue = KEYS[1], KEYS[2]
if not key then return redis.error_reply('ERR usage: inspect key') end

local kind, content, places = redis.call('TYPE', key).ok, {}, {}
if kind == 'string' and redis.call('STRLEN', key) <= 1100 then
  content = {redis.call('GET', key)}
elseif kind == 'zset' and redis.call('ZSCORE', key, 'watchlock:size') then
  content = redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
end
if queue and redis.call('TYPE', queue).ok == 'zset' then
  places = redis.call('ZRANGEBYSCORE', queue, '(0', '+inf')
end
local time = redis.call('TIME')
return {kind, redis.call('PTTL', key), time[1] * 1000 + math.floor(time[2] / 1000), content, places}
