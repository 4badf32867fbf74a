-- Makes a held lock last for at least ttl_ms from now. It never creates or
-- shortens one.
--
-- KEYS  key
-- ARGV  token ttl_ms [also token...]
--
--   also   one more lock for each further token, and one more key for each
--
-- Reply, or with "also" a list of them:
--   1   extended
--   0   the token does not hold the lock

local tokens = {ARGV[1], unpack(ARGV, 4)}
if #KEYS == 0 or #KEYS ~= #tokens or not string.find(ARGV[2] or '', '^[1-9]%d*$') then
  return redis.error_reply('ERR usage: extend key , token ttl_ms (a positive integer)')
end
local ttl = tonumber(ARGV[2])

-- It always writes, or a WAIT that follows would acknowledge nothing; and
-- PEXPIRE as the first write lets the script run at maxmemory.
local function prolong(key)
  local left = redis.call('PTTL', key)
  redis.call('PEXPIRE', key, left > ttl and string.format('%d', left) or ARGV[2])
end

local function extend(key, token)
  if redis.pcall('GET', key) == token then
    prolong(key)
    return 1
  end

  local kind = redis.call('TYPE', key).ok
  if kind == 'string' then redis.call('GET', key) end -- raises what pcall hid, such as an ACL refusal
  if kind ~= 'zset' or not redis.call('ZSCORE', key, 'watchlock:size') then return 0 end

  -- A shared lock: a sorted set of tokens, scored by expiry.
  local time = redis.call('TIME')
  local now = time[1] * 1000 + math.floor(time[2] / 1000)
  local expiry = tonumber(redis.call('ZSCORE', key, token) or 0)
  if expiry < now then return 0 end
  prolong(key)
  redis.call('ZADD', key, 'XX', string.format('%d', math.max(expiry, now + ttl)), token)
  return 1
end

local replies = {}
for i, token in ipairs(tokens) do replies[i] = extend(KEYS[i], token) end
return #tokens == 1 and replies[1] or replies
