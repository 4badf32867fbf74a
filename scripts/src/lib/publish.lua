-- A cluster sends a PUBLISH to every node, and an SPUBLISH only within the shard.
-- Whoever names a channel of the sharded form listens for both, so PUBLISH serves
-- when SPUBLISH is unknown or refused, or finds nobody here, as in a migration.
-- Listeners also poll, so a message that the ACL refuses is no failure.
local function publish(channel, text)
  local heard = string.match(channel, '^watchlock:.*:{%d+}$') and redis.pcall('SPUBLISH', channel, text)
  if type(heard) ~= 'number' or heard == 0 then redis.pcall('PUBLISH', channel, text) end
end

local function tell(waiter, news, detail)
  publish(waiter.channel, news .. ' ' .. waiter.note .. (detail or ''))
end

-- The message says how much sooner than the waiter's place the grant ends.
local function tell_granted(waiter, expiry)
  tell(waiter, 'granted', waiter.window and ' ' .. int(waiter.expiry - expiry))
end
