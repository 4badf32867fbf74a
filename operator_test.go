package watchlock_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
)

func (s *site) inspect(key string) watchlock.State {
	s.Helper()
	state, err := s.manager().Inspect(s.ctx, key)
	s.ok(err)
	return state
}

func managerReleaseComparesTheToken(s *site) {
	token := s.locked(s.mutex()).Lease().Token()
	m := s.manager()
	s.is(m.Release(s.ctx, s.key, token[:len(token)-1]), watchlock.ErrNotHeld)
	s.busy()
	s.ok(m.Release(s.ctx, s.key, token))
	s.free(s.key)
	s.is(m.Release(s.ctx, s.key, token), watchlock.ErrNotHeld)
}

func revokeNeverMakesTwoHolders(s *site) {
	m := s.manager()
	mu := s.locked(s.mutex(watchlock.WithTTL(never)))
	s.is(m.Revoke(s.ctx, s.key, "someone else"), watchlock.ErrNotHeld)
	s.ok(m.Revoke(s.ctx, s.key, mu.Lease().Token()))
	s.ok(m.Revoke(s.ctx, s.key, mu.Lease().Token()))
	holder := s.inspect(s.key).Holders[0]
	s.assert(holder.Status == watchlock.StatusRevoked && holder.Token == mu.Lease().Token() && holder.TTL > never/2,
		"the revoked holder shows as %+v", holder)
	s.busy()
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)

	// A holder that never unlocks is told, and keeps the key until its lease has run out.
	hung := s.locked(s.mutex(watchlock.WithTTL(ttl))).Lease()
	s.ok(m.Revoke(s.ctx, s.key, hung.Token()))
	s.ends(hung, watchlock.ErrLost)
	s.locked(mu)
	s.assert(time.Now().After(hung.Deadline()), "a rival entered before the revoked lease's deadline")
}

func inspectAndListDescribeAMutex(s *site) {
	s.assert(s.inspect(s.key).Kind == watchlock.KindFree, "an absent key is not free")
	before := time.Now().Truncate(time.Millisecond)
	m := s.manager(watchlock.WithLabel("me@here"))
	token := s.locked(m.Mutex(s.key)).Lease().Token()

	state := s.inspect(s.key)
	s.assert(state.Kind == watchlock.KindMutex && len(state.Holders) == 1 && state.TTL > 0 && state.TTL <= 20*time.Second, "got %+v", state)
	h := state.Holders[0]
	s.assert(h.Token == token && h.Label == "me@here" && h.Status == watchlock.StatusHolding &&
		!h.Asked.Before(before) && !h.Asked.After(time.Now()), "got %+v", h)

	want := []string{s.key}
	for i := range 9 { // enough to reach every node of a cluster
		want = append(want, s.locked(m.Mutex(fmt.Sprint(s.key, i))).Lease().Key())
	}
	s.ok(s.redis.Set(s.ctx, s.key+":session", "data with a TTL", never).Err())
	var got []string
	for state, err := range m.List(s.ctx, s.key+"*") {
		s.ok(err)
		got = append(got, state.Key)
	}
	slices.Sort(got)
	s.assert(slices.Equal(got, want), "listed %q, want %q", got, want)
}

func TestListPagesThroughALargeKeyspaceAndStopsWhenAsked(t *testing.T) {
	s := onRedis(t)
	m := s.manager()
	const locks = 700
	for i := range locks {
		s.locked(m.Mutex(fmt.Sprint("lock:", i)))
	}
	s.ok(s.redis.Set(s.ctx, "", "the empty key", 0).Err())
	listed := 0
	for _, err := range m.List(s.ctx, "") {
		s.ok(err)
		listed++
	}
	s.assert(listed == locks, "listed %d of %d locks", listed, locks)

	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	var last error
	for _, last = range m.List(ctx, "*") {
		cancel()
	}
	s.is(last, context.Canceled)
}
