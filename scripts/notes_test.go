package scripts_test

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/keyname"
)

var jobQueue = keyname.Queue("job")

// bothKeys is the KEYS of a script that is given the queue.
var bothKeys = "job " + jobQueue + " , "

// overhear returns a function that checks all the messages on channel since its last call.
func (b *bench) overhear(channel string) func(want ...string) {
	b.Helper()
	subscription := b.redis.Subscribe(b.ctx, channel)
	b.Cleanup(func() { _ = subscription.Close() })
	_, err := subscription.Receive(b.ctx)
	b.ok(err)
	return func(want ...string) {
		b.Helper()
		b.ok(b.redis.Publish(b.ctx, channel, "end").Err())
		for _, payload := range append(want, "end") {
			message, err := subscription.ReceiveMessage(b.ctx)
			b.ok(err)
			b.equal("the next message", message.Payload, payload)
		}
	}
}

// hasNote checks that member's score is the negated sum of base and about the given time.
func (b *bench) hasNote(member string, base int64, at time.Time) {
	b.Helper()
	score, err := b.redis.ZScore(b.ctx, jobQueue, member).Result()
	b.ok(err)
	if noted := time.UnixMilli(int64(-score) - base); noted.Sub(at).Abs() > time.Minute {
		b.Fatalf("%s notes %v, want %v", member, noted, at)
	}
}

func TestStoredWatcherIsANoteThatIsToldOfEachChangeAndNothingElse(t *testing.T) {
	b := newBench(t)
	heard := b.overhear("news")
	b.replies("inspect.lua "+bothKeys+"first "+hour+" news", "none")
	b.hasMembers(jobQueue, `!news => -\d+`, "watchlock:notes => 0")
	b.hasNote("!news", 1<<44, b.now().Add(time.Hour))
	b.expiresIn(jobQueue, time.Hour)

	b.replies("acquire.lua "+bothKeys+"a "+hour, "1")
	heard("changed job")
	b.replies("acquire.lua "+bothKeys+"a "+hour, "1")
	b.replies("extend.lua "+bothKeys+"a "+hour, "1")
	b.replies("acquire.lua "+bothKeys+"b "+hour+" wait "+hour, "0")
	b.replies("release.lua "+bothKeys+"b", "0")
	heard()
	b.replies("release.lua "+bothKeys+"a", "1")
	heard("changed job")
}

func TestLapsedWatcherIsNotToldAndTheNextClearsItAway(t *testing.T) {
	b := newBench(t)
	heard := b.overhear("gone")
	b.replies("inspect.lua "+bothKeys+"first "+hour+" live", "none")
	lapsed := -float64(1<<44 + b.now().Add(-time.Second).UnixMilli())
	b.ok(b.redis.ZAdd(b.ctx, jobQueue, redis.Z{Member: "!gone", Score: lapsed}).Err())
	b.replies("acquire.lua "+bothKeys+"a "+hour, "1")
	heard()
	b.replies("inspect.lua "+bothKeys+"first "+hour+" live", "string")
	b.hasMembers(jobQueue, `!live => -\d+`, "watchlock:notes => 0")
}

func TestStoredStartIsANoteThatLastsAsLongAsItsHold(t *testing.T) {
	for name, size := range map[string]string{"mutex": "", "semaphore": " size 1"} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			b.replies("acquire.lua "+bothKeys+"a "+hour+size, "1")
			b.hasKeys("job")
			b.replies("acquire.lua "+bothKeys+"b "+hour+size+" wait "+hour+" window "+hour, "0")
			b.replies("release.lua "+bothKeys+"a", "1")
			b.hasMembers(jobQueue, `@b => -\d+`, "watchlock:notes => 0")
			b.hasNote("@b", 1<<46, b.now())

			b.replies("extend.lua "+bothKeys+"b 7200000", "1")
			b.expiresIn(jobQueue, 2*time.Hour)
			b.replies("release.lua "+bothKeys+"b", "1")
			b.hasKeys()
		})
	}
}

func TestOnlyAnEvictionThatTookEffectIsPublished(t *testing.T) {
	b := newBench(t)
	heard := b.overhear("watchlock:evictions")
	b.replies("acquire.lua job , a "+hour, "1")
	b.replies("acquire.lua job , marker 1 from stranger hint 1", "0")
	b.replies("release.lua job , stranger hint 2", "0")
	b.replies("release.lua job , a check 1 hint 3", "1")
	b.replies("acquire.lua job , marker 1 from a hint 4", "1")
	b.replies("release.lua job , marker hint 5", "1")
	heard("evicted 4", "evicted 5")
}
