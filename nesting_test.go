package watchlock_test

import (
	"context"
	"testing"

	"github.com/watchlock/watchlock"
)

func doNothing(context.Context) error { return nil }

func TestNestedReaderPassesAWriterThatWaitsForItsOuterHold(t *testing.T) {
	for name, inner := range map[string]func(*fixture, *watchlock.Manager) *watchlock.RWMutex{
		"same Manager":    func(f *fixture, m *watchlock.Manager) *watchlock.RWMutex { return m.RWMutex(f.key) },
		"another Manager": func(f *fixture, _ *watchlock.Manager) *watchlock.RWMutex { return f.newManager().RWMutex(f.key) },
		"WithoutQueue": func(f *fixture, m *watchlock.Manager) *watchlock.RWMutex {
			return m.RWMutex(f.key, watchlock.WithoutQueue())
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(f *fixture) {
				m := f.newManager(withoutPolling...)
				rw := inner(f, m)
				var writer, stranger *call
				f.requireNoError(m.RWMutex(f.key).RDo(f.ctx, func(ctx context.Context) error {
					writer = f.startLock(f.newMutex(withoutPolling...))
					stranger = f.startCall(func() error { return m.RWMutex(f.key).RDo(f.ctx, doNothing) })
					nested := f.startCall(func() error {
						return rw.RDo(ctx, func(ctx context.Context) error { return rw.RDo(ctx, doNothing) })
					})
					f.requireNoError(nested.promptResult())
					writer.requireBlocked()
					return nil
				}))
				f.requireNoError(writer.promptResult())
				stranger.requireBlocked()
			})
		})
	}
}

func TestReleasedLeasesContextGivesNoWayPastTheQueue(t *testing.T) {
	inBubble(t, func(f *fixture) {
		rw := f.newManager(withoutPolling...).RWMutex(f.key)
		f.mustAcquire(rw.RLock(f.ctx))
		released := f.mustAcquire(rw.RLock(f.ctx))
		f.requireNoError(released.Release(f.ctx))
		f.startLock(f.newMutex(withoutPolling...))
		f.startCall(func() error { return rw.RDo(context.WithoutCancel(released.Context()), doNothing) }).requireBlocked()
	})
}

func TestUpgradeAndDowngradeFailAtOnce(t *testing.T) {
	inBubble(t, func(f *fixture) {
		rw := f.newManager().RWMutex(f.key)
		f.requireErrorIs(rw.RDo(f.ctx, func(ctx context.Context) error { return rw.Do(ctx, f.mustNotRun) }), watchlock.ErrReentrant)
		f.requireErrorIs(rw.Do(f.ctx, func(ctx context.Context) error { return rw.RDo(ctx, f.mustNotRun) }), watchlock.ErrReentrant)
	})
}

// startWholeSemaphore queues a request for all three permits, which waits for every holder.
func (f *fixture) startWholeSemaphore() *call {
	sem := f.newManager(withoutPolling...).Semaphore(f.key, 3)
	whole := f.startCall(func() error { return sem.Do(f.ctx, 3, doNothing) })
	f.awaitWaiters(f.key, 1)
	return whole
}

func TestNestedPermitsThatFitPassTheQueue(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		sem := f.newManager(withoutPolling...).Semaphore(f.key, 3)
		outer := f.mustAcquire(sem.Acquire(f.ctx, 1))
		whole := f.startWholeSemaphore()
		f.requireNoError(f.startCall(func() error { return sem.Do(outer.Context(), 2, doNothing) }).promptResult())
		whole.requireBlocked()
		f.requireNoError(outer.Release(f.ctx))
		f.requireNoError(whole.promptResult())
	})
}

func TestNestedPermitsThatMustWaitDoSoAtTheFront(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		sem := f.newManager(withoutPolling...).Semaphore(f.key, 3)
		outer := f.mustAcquire(sem.Acquire(f.ctx, 1))
		other := f.mustAcquire(f.newManager().Semaphore(f.key, 3).Acquire(f.ctx, 1))
		whole := f.startWholeSemaphore()
		nested := f.startCall(func() error { return sem.Do(outer.Context(), 2, doNothing) })
		f.awaitWaiters(f.key, 2)
		nested.requireBlocked()
		f.requireNoError(other.Release(f.ctx))
		f.requireNoError(nested.promptResult())
		f.requireNoError(outer.Release(f.ctx))
		f.requireNoError(whole.promptResult())
	})
}

func TestNestedPermitsThatCanNeverFitFailAtOnce(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m := f.newManager()
		sem := m.Semaphore(f.key, 3)
		first := f.mustAcquire(sem.Acquire(f.ctx, 1))
		between := f.mustAcquire(asMutex(first.Context(), m, "another key"))
		second := f.mustAcquire(sem.Acquire(between.Context(), 1))

		err := f.startCall(func() error { return sem.Do(second.Context(), 2, f.mustNotRun) }).promptResult()
		f.requireErrorIs(err, watchlock.ErrReentrant)
		f.requireErrorContains(err, "4 permits of 3")
		f.requireNoError(sem.Do(second.Context(), 1, doNothing))

		f.requireNoError(first.Release(f.ctx)) // so its permit no longer counts
		f.requireNoError(sem.Do(second.Context(), 2, doNothing))
	})
}

func TestLostButUnreleasedMutexDoesNotWaitForItself(t *testing.T) {
	test := func(f *fixture) {
		m := f.newManager(watchlock.WithTTL(shortTTL))
		mu := f.mustLock(m.Mutex(f.key))
		ctx := context.WithoutCancel(mu.Lease().Context())
		f.deleteKey(f.key)
		f.awaitLeaseEnd(mu.Lease(), watchlock.ErrLost)
		f.requireErrorIs(f.startCall(func() error { return mu.Lock(ctx) }).promptResult(), watchlock.ErrReentrant)

		// The lost lease holds no key, and so is not in the way of another Mutex value.
		f.requireNoError(m.Mutex(f.key).Do(ctx, doNothing))
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
		f.requireNoError(mu.Do(ctx, doNothing))
	}
	inBubble(t, test)
	inQuorumBubble(t, test)
}
