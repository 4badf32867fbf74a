package scripts_test

import (
	"strconv"
	"testing"
	"time"

	"github.com/watchlock/watchlock/scripts"
)

// as32Bit makes a script format integers as it would on a 32-bit server, where
// Lua casts them to a C long.
const as32Bit = `local string = setmetatable({format = function(format, ...)
	local values = {...}
	if string.find(format, '%%[%d.]*[diouxX]') then
		for i, n in ipairs(values) do
			if type(n) == 'number' then values[i] = math.max(math.min(n, 2^31 - 1), -2^31) end
		end
	end
	return string.format(format, unpack(values))
end}, {__index = string})
`

func TestTimesAndFencesAreExactOnA32BitServer(t *testing.T) {
	b := newBench(t)
	const year = 365 * 24 * time.Hour // more milliseconds than 32 bits hold
	long := year.Milliseconds()
	run := func(script string, keys []string, args ...any) {
		t.Helper()
		b.ok(b.redis.Eval(b.ctx, as32Bit+script, keys, args...).Err())
	}

	run(scripts.Acquire, []string{"job", "queue", "fence"}, "holder", long)
	run(scripts.Extend, []string{"job"}, "holder", 1000)
	b.expiresIn("job", year)
	fence, _ := strconv.ParseInt(b.redis.Get(b.ctx, "fence").Val(), 10, 64)
	if off := b.now().Sub(time.UnixMicro(fence)).Abs(); off > time.Minute {
		t.Errorf("the fence %d is %v from the clock", fence, off)
	}

	run(scripts.Acquire, []string{"job", "queue"}, "waiter", hour, "wait", hour)
	run(scripts.Release, []string{"job", "queue"}, "holder")
	b.stores("job", "waiter")
	b.expiresIn("job", time.Hour)
	run(scripts.Release, []string{"job"}, "waiter", "keep", long)
	b.expiresIn("job", year)

	run(scripts.Acquire, []string{"permits"}, "heavy", 60000, "size", int64(1)<<40, "weight", int64(1)<<35)
	run(scripts.Extend, []string{"permits"}, "heavy", hour)
	b.hasMembers("permits", "watchlock:size => -1099511627776", "watchlock:used => -34359738368",
		"watchlock:weight:heavy => -34359738368", "heavy => EXPIRY")
}
