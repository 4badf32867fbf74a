local function grant_to_waiter(lock, queue, waiter, expiry, is_caller)
  if lock.free then forget_starts(queue) end
  grant(lock, waiter.token, waiter, expiry)
  if not is_caller then tell_granted(waiter, expiry) end
  if waiter.window then
    write_note(queue, STARTED .. waiter.token, STARTS, now())
    keep_queue(queue, expiry - now())
  end
end

-- A waiter that has come to the front must ask within its window, like any other.
local function end_quiet(queue, waiter)
  local arrival = arrival_of(queue, waiter.token)
  remove_place(queue, arrival)
  waiter.quiet = false
  write_place(queue, waiter, arrival)
end

-- Gives the lock to waiters in order of arrival for as long as they fit, and drops
-- those that are absent. Returns the waiter that it stopped at, if any. caller is
-- the token that is asking now, if any: it gets caller_ttl, and needs no message.
--
-- A waiter may have died just now, so it gets the lock only for its window. Three
-- rules make any number of dead waiters cost one window in all:
--
-- * A quiet waiter has not been asking, so its window opens when it comes to the
--   front. It gets none if an earlier waiter on its channel is absent.
-- * An acquire may come at the end of a dead waiter's window, in which every
--   live Manager has asked. So once it finds a hold lapsed or a waiter absent, it
--   opens no new window: a grant lasts only until its waiter is due.
-- * An acquire that finds room for another waiter at the front carries on a
--   hand-off that was cut short, so the windows that it opens end with that waiter's.
local function hand_off(lock, queue, caller, caller_ttl)
  local wary, absent, absent_channels = caller and lock.lapsed, false, {}
  local latest = MOST
  for step = 0, STEPS do
    local places = redis.call('ZRANGEBYSCORE', queue, '(0', '+inf', 'LIMIT', 0, 2)
    if not places[1] then return nil end
    local waiter = read_place(places[1])
    if waiter.quiet and not absent_channels[waiter.channel] and not (wary and absent) then
      waiter.due = math.min(window_end(waiter), math.max(latest, waiter.due))
    end
    absent = waiter.due <= now()
    absent_channels[waiter.channel], wary = absent, wary or (caller and absent)
    local wants = not absent and not holds(lock, waiter.token)

    if wants and not fits(lock, waiter) then
      if waiter.quiet then end_quiet(queue, waiter) end
      return waiter
    elseif step == STEPS then
      if waiter.quiet then end_quiet(queue, waiter) end
      tell(waiter, 'retry') -- its call, or the caller's next, carries on from here
      lock.backlog = true
      return waiter
    elseif wants and waiter.token == caller then
      grant_to_waiter(lock, queue, waiter, now() + caller_ttl, true)
    elseif wants then
      if step == 0 and caller and not wary then wary, latest = true, waiter.due end
      grant_to_waiter(lock, queue, waiter, wary and waiter.due or window_end(waiter))
    elseif absent and waiter.expiry > now() then
      tell(waiter, 'retry') -- if it is alive after all, it takes its place again
    end
    redis.call('ZREM', queue, waiter.place, INDEX .. waiter.token)
    if not places[2] then return nil end -- while its slot migrates, a key just removed must not be touched
  end
end
