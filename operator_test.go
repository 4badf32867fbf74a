package watchlock_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

func TestRevokingAgainNeverFreesAForeignLockWithoutExpiry(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		f.requireNoError(f.redis.Set(f.ctx, f.key, "foreign", 0).Err())
		proxy.Lose(faultproxy.Reply, acquireSHA)
		for range 2 {
			f.requireNoError(m.Revoke(f.ctx, f.key, "foreign"))
			f.require(f.redis.PTTL(f.ctx, f.key).Val() == -1, "the key no longer lasts for ever")
		}
	})
}

func TestManagerReleaseComparesTheToken(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		token := f.mustLock(f.newMutex()).Lease().Token()
		m := f.newManager()
		f.requireErrorIs(m.Release(f.ctx, f.key, token[:len(token)-1]), watchlock.ErrNotHeld)
		f.requireKeyTaken()
		f.requireNoError(m.Release(f.ctx, f.key, token))
		f.requireKeyFree(f.key)
		f.requireErrorIs(m.Release(f.ctx, f.key, token), watchlock.ErrNotHeld)
	})
}

func TestRevokeNeverMakesTwoHolders(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager()
		mu := f.mustLock(f.newMutex(watchlock.WithTTL(time.Hour)))
		f.awaitSameValue(f.key)
		f.requireErrorIs(m.Revoke(f.ctx, f.key, "someone else"), watchlock.ErrNotHeld)
		f.requireNoError(m.Revoke(f.ctx, f.key, mu.Lease().Token()))
		f.requireNoError(m.Revoke(f.ctx, f.key, mu.Lease().Token()))
		f.awaitSameValue(f.key)
		holder := f.inspect(f.key).Holders[0]
		f.require(holder.Status == watchlock.StatusRevoked && holder.Token == mu.Lease().Token() && holder.TTL > time.Hour/2,
			"the revoked holder shows as %+v", holder)
		f.requireKeyTaken()
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
		f.awaitSameValue(f.key)

		// A holder that never unlocks is told, and keeps the key until its lease has run out.
		hung := f.mustLock(f.newMutex(watchlock.WithTTL(shortTTL))).Lease()
		f.requireNoError(m.Revoke(f.ctx, f.key, hung.Token()))
		f.awaitLeaseEnd(hung, watchlock.ErrLost)
		f.mustLock(mu)
		f.require(time.Now().After(hung.Deadline()), "a rival entered before the revoked lease's deadline")
	})
}

func TestInspectAndListDescribeAMutex(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		f.require(f.inspect(f.key).Kind == watchlock.KindFree, "an absent key is not free")
		before := time.Now().Truncate(time.Millisecond)
		m := f.newManager(watchlock.WithLabel("me@here"))
		token := f.mustLock(m.Mutex(f.key)).Lease().Token()

		state := f.inspect(f.key)
		f.require(state.Kind == watchlock.KindMutex && len(state.Holders) == 1 && state.TTL > 0 && state.TTL <= 20*time.Second, "got %+v", state)
		h := state.Holders[0]
		f.require(h.Token == token && h.Label == "me@here" && h.Status == watchlock.StatusHolding, "got %+v", h)
		if !f.bubble { // the time in a token never goes back within a process, but each bubble's clock does
			f.requireBetween("the time of asking", h.Asked, before, time.Now())
		}

		want := []string{f.key}
		for i := range 9 { // enough to reach every node of a cluster
			want = append(want, f.mustLock(m.Mutex(fmt.Sprint(f.key, i))).Lease().Key())
		}
		f.requireNoError(f.redis.Set(f.ctx, f.key+":session", "data with a TTL", time.Hour).Err())
		var got []string
		for state, err := range m.List(f.ctx, f.key+"*") {
			f.requireNoError(err)
			got = append(got, state.Key)
		}
		slices.Sort(got)
		f.require(slices.Equal(got, want), "listed %q, want %q", got, want)
	})
}

func TestListPagesThroughALargeKeyspaceAndStopsWhenAsked(t *testing.T) {
	onRedis(t, func(f *fixture) {
		m := f.newManager()
		const locks = 700
		for i := range locks {
			f.mustLock(m.Mutex(fmt.Sprint("lock:", i)))
		}
		f.requireNoError(f.redis.Set(f.ctx, "", "the empty key", 0).Err())
		listed := 0
		for _, err := range m.List(f.ctx, "") {
			f.requireNoError(err)
			listed++
		}
		f.require(listed == locks, "listed %d of %d locks", listed, locks)

		ctx, cancel := context.WithCancel(f.ctx)
		defer cancel()
		var last error
		for _, last = range m.List(ctx, "*") {
			cancel()
		}
		f.requireErrorIs(last, context.Canceled)
	})
}
