local FRONT = 2 ^ 40 -- arrivals below this are chosen by their waiters, and come before the clock's

-- A new queue counts from the clock, to come after waiters who have yet to hear
-- of a grant, and after those who may take their place again.
local function next_arrival(queue)
  local last = tonumber(redis.call('ZRANGE', queue, -1, -1, 'WITHSCORES')[2] or 0)
  return (last < FRONT and now() * 1000 or last) + 1
end

-- Puts token in the queue, or refreshes its place there. Returns its arrival.
local function join(queue, token)
  local arrival = arrival_of(queue, token)
  if arrival then
    remove_place(queue, arrival) -- first, as it lets ZADD run at maxmemory
  elseif args.arrival and not redis.call('ZRANGEBYSCORE', queue, int(args.arrival), int(args.arrival))[1] then
    arrival = args.arrival
  else
    arrival = next_arrival(queue)
  end
  local waiter = {expiry = now() + args.wait, size = size, weight = weight, resize = args.resize, token = token,
    channel = args.channel or '-', note = args.note or '-', window = args.window, quiet = args.quiet}
  waiter.due = window_end(waiter)
  write_place(queue, waiter, arrival)
  keep_queue(queue, args.wait)
  return arrival
end
