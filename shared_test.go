package watchlock_test

import (
	"context"
	"testing"

	"github.com/watchlock/watchlock"
)

// startShare queues for a share of the site's key, behind the n-1 waiters there.
func (s *site) startShare(n int, acquire func(context.Context) (*watchlock.Lease, error)) (*call, func() *watchlock.Lease) {
	s.Helper()
	var lease *watchlock.Lease
	c := s.start(func() (err error) {
		lease, err = acquire(s.ctx)
		return err
	})
	s.queued(s.key, n)
	return c, func() *watchlock.Lease {
		s.Helper()
		s.ok(c.result())
		return lease
	}
}

func (s *site) refused(_ *watchlock.Lease, err error) {
	s.Helper()
	s.is(err, watchlock.ErrLocked)
}

func readersShareAndExcludeWriters(s *site) {
	rw := s.manager().RWMutex(s.key)
	first, second := s.held(rw.RLock(s.ctx)), s.held(s.manager().RWMutex(s.key).TryRLock(s.ctx))
	state := s.inspect(s.key)
	s.assert(state.Kind == watchlock.KindReaders && len(state.Holders) == 2, "got %+v", state)
	s.says(rw.Lock(first.Context()), "not reentrant")
	s.is(rw.TryLock(s.ctx), watchlock.ErrLocked)
	s.ok(first.Release(s.ctx))
	s.is(first.Release(s.ctx), watchlock.ErrNotHeld)
	s.busy()
	s.ok(second.Release(s.ctx))
	s.assert(s.redis.Exists(s.ctx, s.key).Val() == 0, "the last reader left the key behind")

	s.locked(s.mutex())
	s.refused(rw.TryRLock(s.ctx))
}

func neitherReadersNorWritersStarve(s *site) {
	rw := s.manager(watchlock.WithTTL(never), watchlock.WithPollInterval(never)).RWMutex(s.key)
	reader := s.held(rw.RLock(s.ctx))
	writer := s.startLock(rw.Mutex)
	s.queued(s.key, 1)
	s.refused(rw.TryRLock(s.ctx))
	early, earlyLease := s.startShare(2, rw.RLock)
	_, lateLease := s.startShare(3, rw.RLock)
	lastWriter := s.startLock(s.mutex())
	s.queued(s.key, 4)

	s.ok(reader.Release(s.ctx))
	s.ok(writer.result())
	early.blocked()
	s.ok(rw.Unlock(s.ctx))
	first, second := earlyLease(), lateLease()
	s.ok(first.Release(s.ctx))
	lastWriter.blocked()
	s.ok(second.Release(s.ctx))
	s.ok(lastWriter.result())
}

func deadReaderLapsesWhileLiveOnesStay(s *site) {
	dying := s.manager(watchlock.WithTTL(ttl))
	dead := s.held(dying.RWMutex(s.key).RLock(s.ctx))
	live := s.held(s.manager(watchlock.WithTTL(ttl)).RWMutex(s.key).RLock(s.ctx))
	s.ok(dying.Close())
	watcher := s.manager()
	s.eventually("the dead reader lapses", func() bool {
		state, _ := watcher.Inspect(s.ctx, s.key)
		return len(state.Holders) == 1
	})
	s.renewed(live)
	s.busy()
	s.ok(live.Release(s.ctx))
	s.free(s.key)
	s.is(dead.Release(s.ctx), watchlock.ErrLost)
}

func semaphoreNeverExceedsItsSize(s *site) {
	room := &occupancy{limit: 5}
	var turns []func() error
	for _, weight := range []int{1, 1, 2, 3, 5} {
		sem := s.manager().Semaphore(s.key, 5)
		turns = append(turns, func() error { return sem.Do(s.ctx, weight, room.visit(weight)) })
	}
	s.repeatedly(turns...)
	s.assert(s.redis.Exists(s.ctx, s.key).Val() == 0, "permits were left behind")
}

func largeRequestIsNotStarved(s *site) {
	sem := s.manager(watchlock.WithTTL(never), watchlock.WithPollInterval(never)).Semaphore(s.key, 3)
	small := s.held(sem.Acquire(s.ctx, 1))
	ctx, cancel := context.WithCancel(s.ctx)
	impatient, _ := s.startShare(1, func(context.Context) (*watchlock.Lease, error) { return sem.Acquire(ctx, 3) })
	s.refused(sem.TryAcquire(s.ctx, 1))
	behind, behindLease := s.startShare(2, func(ctx context.Context) (*watchlock.Lease, error) { return sem.Acquire(ctx, 2) })
	_, largeLease := s.startShare(3, func(ctx context.Context) (*watchlock.Lease, error) { return sem.Acquire(ctx, 3) })
	behind.blocked()

	cancel() // which lets in the request behind it
	s.is(impatient.result(), context.Canceled)
	s.ok(behindLease().Release(s.ctx))
	s.refused(sem.TryAcquire(s.ctx, 1))
	s.ok(small.Release(s.ctx))
	token := largeLease().Token()
	state := s.inspect(s.key)
	s.assert(state.Kind == watchlock.KindSemaphore && state.Size == 3 && len(state.Holders) == 1 &&
		state.Holders[0].Weight == 3 && state.Holders[0].Token == token, "got %+v", state)
}

func deadHoldersPermitsReturn(s *site) {
	dying := s.manager(watchlock.WithTTL(ttl))
	s.held(dying.Semaphore(s.key, 4).Acquire(s.ctx, 3))
	sem := s.manager(watchlock.WithTTL(never), watchlock.WithPollInterval(never)).Semaphore(s.key, 4)
	s.held(sem.Acquire(s.ctx, 1))
	s.ok(dying.Close())
	s.held(sem.Acquire(s.ctx, 3))
	s.refused(sem.TryAcquire(s.ctx, 1))
}

func anotherSizeIsAnError(s *site) {
	m := s.manager()
	s.held(m.Semaphore(s.key, 3).Acquire(s.ctx, 1))
	_, err := m.Semaphore(s.key, 4).Acquire(s.ctx, 1)
	s.says(err, "size 3, not 4")
	_, err = m.RWMutex(s.key).RLock(s.ctx)
	s.says(err, "size 3, not 0")
	s.busy()
}

func sharedHoldsCanBeRevokedAndKept(s *site) {
	m := s.manager(watchlock.WithTTL(ttl), watchlock.WithFencing())
	sem := m.Semaphore(s.key, 5)
	revoked, bystander := s.held(sem.Acquire(s.ctx, 3)), s.held(sem.Acquire(s.ctx, 2))
	s.assert(bystander.Fence() > revoked.Fence() && revoked.Fence() > 0, "the fences did not rise")
	s.ok(m.Revoke(s.ctx, s.key, revoked.Token()))
	s.refused(sem.TryAcquire(s.ctx, 1))
	s.ends(revoked, watchlock.ErrLost)
	s.is(revoked.Release(s.ctx), watchlock.ErrLost)

	s.ok(s.held(m.Semaphore(s.key, 5, watchlock.WithMinHold(never)).TryAcquire(s.ctx, 3)).Release(s.ctx))
	s.refused(sem.TryAcquire(s.ctx, 1))
	s.ok(bystander.Release(s.ctx))
	s.refused(sem.TryAcquire(s.ctx, 3))
	s.held(sem.TryAcquire(s.ctx, 2))
}

func TestMoreReadersThanOneScriptCallServesAllGetIn(t *testing.T) {
	s := onRedis(t)
	const readers = 450
	rw := s.manager(watchlock.WithTTL(never), watchlock.WithPollInterval(never)).RWMutex(s.key)
	s.locked(rw.Mutex)
	var calls []*call
	for range readers {
		calls = append(calls, s.start(func() error {
			_, err := rw.RLock(s.ctx)
			return err
		}))
	}
	s.queued(s.key, readers)
	s.ok(rw.Unlock(s.ctx))
	for _, c := range calls {
		s.ok(c.result())
	}
}
