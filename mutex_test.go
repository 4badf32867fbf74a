package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
)

// The properties of a Mutex. TestConformance runs them on every deployment.

// occupancy notices more holders at once than a lock allows.
type occupancy struct {
	limit  int64
	inside atomic.Int64
}

func (o *occupancy) visit(weight int) func(context.Context) error {
	return func(context.Context) error {
		defer o.inside.Add(-int64(weight))
		if n := o.inside.Add(int64(weight)); n > o.limit {
			return fmt.Errorf("%d inside, where the limit is %d", n, o.limit)
		}
		time.Sleep(time.Millisecond)
		return nil
	}
}

// repeatedly runs each of turns ten times over, all at once.
func (s *site) repeatedly(turns ...func() error) {
	s.Helper()
	var group errgroup.Group
	for _, turn := range turns {
		group.Go(func() error {
			for range 10 {
				if err := turn(); err != nil {
					return err
				}
			}
			return nil
		})
	}
	s.ok(group.Wait())
}

func holdersNeverOverlap(s *site) {
	room := &occupancy{limit: 1}
	var turns []func() error
	for range 3 {
		mu := s.mutex(watchlock.WithPollInterval(50 * time.Millisecond))
		turn := func() error { return mu.Do(s.ctx, room.visit(1)) }
		turns = append(turns, turn, turn) // two goroutines share each value
	}
	s.repeatedly(turns...)
}

func holdOutlastsItsTTL(s *site) {
	mu := s.locked(s.mutex(watchlock.WithTTL(ttl)))
	time.Sleep(ttl * 3 / 2)
	s.alive(mu.Lease())
	s.busy()
	s.ok(mu.Unlock(s.ctx))
	s.free(s.key)
}

func contextBoundsTheWaitNotTheHold(s *site) {
	type name struct{}
	ctx, cancel := context.WithCancel(context.WithValue(s.ctx, name{}, "kept"))
	mu := s.mutex(watchlock.WithTTL(ttl))
	s.ok(mu.Lock(ctx))
	cancel()
	s.renewed(mu.Lease())
	s.assert(mu.Lease().Context().Value(name{}) == "kept", "the lease lost the context's value")

	ctx, cancel = context.WithTimeout(s.ctx, 50*time.Millisecond)
	defer cancel()
	rival := s.mutex()
	s.is(rival.Lock(ctx), context.DeadlineExceeded)
	s.ends(rival.Lease(), watchlock.ErrNotHeld)
	s.is(rival.Unlock(s.ctx), watchlock.ErrNotHeld)
}

func deletedKeyIsALossAndStaysDeleted(s *site) {
	mu := s.locked(s.mutex(watchlock.WithTTL(ttl)))
	s.erase(s.key)
	s.ends(mu.Lease(), watchlock.ErrLost)
	s.says(context.Cause(mu.Lease().Context()), "deleted") // rather than timed out

	next := s.locked(s.mutex())
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
	s.ok(next.Unlock(s.ctx))
}

func unlockReportsALossThatNobodyNoticed(s *site) {
	mu := s.locked(s.mutex(watchlock.WithTTL(never)))
	s.erase(s.key)
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
}

func unlockWithAnEndedContextReleases(s *site) {
	mu := s.locked(s.mutex())
	lease := mu.Lease()
	ctx, cancel := context.WithCancel(s.ctx)
	cancel()
	s.ok(mu.Unlock(ctx))
	s.ends(lease, watchlock.ErrNotHeld)
	s.free(s.key)
}

func lateUnlockCannotFreeAnotherGoroutine(s *site) {
	mu := s.locked(s.mutex(watchlock.WithTTL(ttl)))
	s.erase(s.key)
	s.ends(mu.Lease(), watchlock.ErrLost)

	s.is(mu.TryLock(s.ctx), watchlock.ErrLocked)
	second := s.startLock(mu)
	second.blocked()
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
	s.ok(second.result())
	s.busy()
	s.ok(mu.Unlock(s.ctx))
}

func oldLeaseCannotReleaseANewHold(s *site) {
	mu := s.locked(s.mutex())
	old := mu.Lease()
	s.ok(old.Release(s.ctx))
	s.locked(mu)
	s.is(old.Release(s.ctx), watchlock.ErrNotHeld)
	s.assert(old.Token() != mu.Lease().Token(), "a token was used twice")
	s.ok(mu.Unlock(s.ctx))
}

func doCoversWorkAfterCancellation(s *site) {
	ctx, cancel := context.WithCancel(s.ctx)
	s.ok(s.mutex(watchlock.WithTTL(ttl)).Do(ctx, func(ctx context.Context) error {
		cancel()
		s.is(ctx.Err(), context.Canceled)
		lease, _ := watchlock.FromContext(ctx)
		s.renewed(lease)
		s.busy()
		return nil
	}))
	s.free(s.key)
}

func doReportsLossEvenIfWorkSucceeds(s *site) {
	mu := s.mutex(watchlock.WithTTL(ttl))
	for _, result := range []error{nil, errors.New("the work's own")} {
		err := mu.Do(s.ctx, func(ctx context.Context) error {
			s.erase(s.key)
			s.await("the work is told", ctx.Done())
			s.is(context.Cause(ctx), watchlock.ErrLost)
			return result
		})
		s.is(err, watchlock.ErrLost)
		s.assert(result == nil || errors.Is(err, result), "Do dropped the work's error: %v", err)
	}
}

func doReleasesOnPanic(s *site) {
	defer func() {
		s.assert(recover() == "boom", "the panic did not come through")
		s.free(s.key)
	}()
	_ = s.mutex().Do(s.ctx, func(context.Context) error { panic("boom") })
}

func fixedLeaseIsNeverRenewed(s *site) {
	mu := s.locked(s.mutex(watchlock.WithTTL(ttl), watchlock.WithoutRenewal()))
	lease, deadline := mu.Lease(), mu.Lease().Deadline()
	s.locked(s.mutex())
	s.ends(lease, watchlock.ErrLost)
	s.assert(lease.Deadline().Equal(deadline), "the deadline moved")
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
}

func closeEndsLeasesAndWaitersButKeepsKeys(s *site) {
	m := s.manager()
	mu := s.locked(m.Mutex(s.key))
	remote, local := s.startLock(m.Mutex(s.key)), s.startLock(mu)
	remote.blocked()

	s.ok(m.Close())
	s.is(context.Cause(mu.Lease().Context()), watchlock.ErrClosed)
	s.is(remote.result(), watchlock.ErrClosed)
	s.is(local.result(), watchlock.ErrClosed)
	s.is(m.Mutex(s.key+":other").Lock(s.ctx), watchlock.ErrClosed)
	s.busy()

	s.ok(mu.Unlock(s.ctx))
	s.free(s.key)
}

func nestedLockFailsAtOnce(s *site) {
	m := s.manager()
	mu := m.Mutex(s.key)
	var stale context.Context
	s.ok(mu.Do(s.ctx, func(ctx context.Context) error {
		stale = context.WithoutCancel(ctx)
		s.says(mu.Lock(ctx), "not reentrant")
		return m.Mutex(s.key+":inner").Do(ctx, func(ctx context.Context) error {
			s.says(m.MultiMutex([]string{"elsewhere", s.key}).Lock(ctx), "not reentrant")
			return nil
		})
	}))
	s.ok(mu.Lock(stale))
}

func foreignDataIsBusyAndUntouched(s *site) {
	m := s.manager()
	for _, write := range [][]any{{"set", "value"}, {"hset", "field", "1"}, {"zadd", 1, "member"}, {"rpush", "item"}} {
		key := fmt.Sprint(s.key, ":", write[0])
		for _, store := range s.stores {
			s.ok(store.Do(s.ctx, append([]any{write[0], key}, write[1:]...)...).Err())
		}
		s.is(m.Mutex(key).TryLock(s.ctx), watchlock.ErrLocked)
		s.is(m.Release(s.ctx, key, "member"), watchlock.ErrNotHeld)
		s.is(m.Revoke(s.ctx, key, "member"), watchlock.ErrNotHeld)
		if !s.quorum {
			_, err := m.RWMutex(key).TryRLock(s.ctx)
			s.is(err, watchlock.ErrLocked)
		}
		state, err := m.Inspect(s.ctx, key)
		s.ok(err)
		s.assert(state.Kind == watchlock.KindForeign && state.TTL < 0, "after %v the key is %+v", write, state)
	}
	s.assert(s.redis.Get(s.ctx, s.key+":set").Val() == "value", "the string changed")
	members := s.redis.ZRangeWithScores(s.ctx, s.key+":zadd", 0, -1).Val()
	s.assert(len(members) == 1 && members[0] == redis.Z{Score: 1, Member: "member"}, "the sorted set is now %v", members)
	for state, err := range m.List(s.ctx, s.key+":*") {
		s.Fatalf("List showed data: %+v, %v", state, err)
	}
}

func keysMayHoldAnyBytes(s *site) {
	holders, waiters := s.manager(), s.manager(watchlock.WithLabel("a b\x00\n%s@'"))
	for _, suffix := range []string{"\x00\xff\r\n", " ']] --", "{", "}", "{}", "}{", "{}{tag}", "{tag}", "ключ"} {
		key := s.key + suffix
		holder, waiter := s.locked(holders.Mutex(key)), waiters.Mutex(key)
		s.is(waiter.TryLock(s.ctx), watchlock.ErrLocked)
		waiting := s.startLock(waiter)
		if !s.quorum {
			s.queued(key, 1)
		}
		s.ok(holder.Unlock(s.ctx))
		s.ok(waiting.result())
		s.ok(waiter.Unlock(s.ctx))
	}
}
