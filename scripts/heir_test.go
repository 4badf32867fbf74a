package scripts_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock/scripts"
)

// recorded runs a script at the time in its last argument. It replies with the script's
// reply, what that published and SET, and whether it came to read a lock's TYPE.
const recorded = `local time, effects, general = table.remove(ARGV), {}, 0
local function recording(call)
	return function(name, ...)
		if name == 'TIME' then return {time, 0} end
		if name == 'TYPE' then general = 1 end
		if name == 'PUBLISH' or name == 'SET' then effects[#effects + 1] = table.concat({name, ...}, ' ') end
		return call(name, ...)
	end
end
local redis = {call = recording(redis.call), pcall = recording(redis.pcall), error_reply = redis.error_reply}
local function script() %s end
return {script(), effects, general}`

// playQueue lets a seed take "job", watch it, join its queue and release it with the
// given script. It returns all that followed, and how often the general case was spared.
func (b *bench) playQueue(seed uint64, start time.Time, release string) (history string, shortcuts int) {
	b.ok(b.redis.Del(b.ctx, "job", "q").Err())
	random, clock := rand.New(rand.NewPCG(seed, 0)), start.Unix()
	run := func(script string, args ...any) (general bool) {
		reply, err := b.redis.Eval(b.ctx, fmt.Sprintf(recorded, script), []string{"job", "q"}, append(args, clock)...).Slice()
		b.ok(err)
		history += fmt.Sprintln(args, reply[1], b.redis.ZRangeWithScores(b.ctx, "q", 0, -1).Val())
		if script == release {
			history += fmt.Sprintln("replied", reply[0], "and left", b.redis.Get(b.ctx, "job").Val())
		}
		return reply[2] == int64(1)
	}
	oneIn := func(n int, args ...any) []any {
		if random.IntN(n) > 0 {
			return nil
		}
		return args
	}
	for step := range 12 {
		clock += random.Int64N(2)
		switch choice := random.IntN(20); {
		case choice == 0:
			run(scripts.Inspect, "first", 4000, "watcher")
		case choice < 12:
			args := []any{fmt.Sprint("t", step), hour, "wait", hour, "channel", fmt.Sprint("c", random.IntN(3)), "note", step}
			if random.IntN(8) > 0 {
				args = append(append(args, "window", 4000), oneIn(6, "quiet", 1)...)
			}
			run(scripts.Acquire, append(append(args, oneIn(12, "size", 0)...), oneIn(12, "arrival", 1)...)...)
		default:
			holder := b.redis.Get(b.ctx, "job").Val()
			if holder == "" || choice == 12 {
				holder = fmt.Sprint("t", random.IntN(step+1))
			}
			if !run(release, holder) && b.redis.Exists(b.ctx, "job").Val() == 1 {
				shortcuts++
			}
		}
	}
	return history, shortcuts
}

func TestTheUsualHandOffDoesWhatTheGeneralCaseWould(t *testing.T) {
	b := newBench(t)
	generalOnly := strings.Replace(scripts.Release, "pcall(sole_heir, KEYS[2])", "false", 1)
	start, taken := b.now().Add(time.Hour), 0 // so that no key expires by the server's own clock
	for seed := range uint64(150) {
		got, shortcuts := b.playQueue(seed, start, scripts.Release)
		want, none := b.playQueue(seed, start, generalOnly)
		if got != want || none != 0 {
			t.Fatalf("seed %d gave\n%s\nand the general case, with %d shortcuts,\n%s", seed, got, none, want)
		}
		taken += shortcuts
	}
	if taken < 100 {
		t.Fatalf("only %d hand-offs were of the usual kind", taken)
	}
}
