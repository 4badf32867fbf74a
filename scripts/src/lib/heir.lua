local function is_asking(waiter) return waiter.window and not waiter.quiet and waiter.due > now() end

-- Returns the first waiter, if it wants a mutex and a release would have nothing
-- else to see to: nobody watches, and the first two waiters are asking as they should.
local function sole_heir(queue)
  local members = redis.call('ZRANGEBYSCORE', queue, int(-2 * WATCHERS), '+inf', 'LIMIT', '0', '3')
  if members[1] == GUARD then table.remove(members, 1) end
  if not string.find(members[1] or '', '^%d') then return nil end -- only a place begins with a digit
  local heir = read_place(members[1])
  return heir.size == EXCLUSIVE and is_asking(heir) and (not members[2] or is_asking(read_place(members[2]))) and heir
end

-- Does the rest of what hand_off would, once heir holds the key until expiry.
local function settle_heir(queue, heir, expiry)
  forget_starts(queue)
  tell_granted(heir, expiry)
  write_note(queue, STARTED .. heir.token, STARTS, now()) -- the queue lasts as long as the place did
  redis.call('ZREM', queue, heir.place, INDEX .. heir.token)
end
