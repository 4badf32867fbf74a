package watchlock_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/scripts"
)

// startShare queues for a share of the fixture's key, behind the n-1 waiters there.
func (f *fixture) startShare(n int, acquire func(context.Context) (*watchlock.Lease, error)) (*call, func() *watchlock.Lease) {
	f.Helper()
	var lease *watchlock.Lease
	c := f.startCall(func() (err error) {
		lease, err = acquire(f.ctx)
		return err
	})
	f.awaitWaiters(f.key, n)
	return c, func() *watchlock.Lease {
		f.Helper()
		f.requireNoError(c.promptResult())
		return lease
	}
}

func TestReadersShareAndExcludeWriters(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		rw := f.newManager().RWMutex(f.key)
		first, second := f.mustAcquire(rw.RLock(f.ctx)), f.mustAcquire(f.newManager().RWMutex(f.key).TryRLock(f.ctx))
		state := f.inspect(f.key)
		f.require(state.Kind == watchlock.KindReaders && len(state.Holders) == 2, "got %+v", state)
		f.requireErrorContains(rw.Lock(first.Context()), "not reentrant")
		f.requireErrorIs(rw.TryLock(f.ctx), watchlock.ErrLocked)
		f.requireNoError(first.Release(f.ctx))
		f.requireErrorIs(first.Release(f.ctx), watchlock.ErrNotHeld)
		f.requireKeyTaken()
		f.requireNoError(second.Release(f.ctx))
		f.require(f.redis.Exists(f.ctx, f.key).Val() == 0, "the last reader left the key behind")

		f.mustLock(f.newMutex())
		f.requireRefused(rw.TryRLock(f.ctx))
	})
}

func TestNeitherReadersNorWritersStarve(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		rw := f.newManager(watchlock.WithTTL(time.Hour), watchlock.WithPollInterval(time.Hour)).RWMutex(f.key)
		reader := f.mustAcquire(rw.RLock(f.ctx))
		writer := f.startLock(rw.Mutex)
		f.awaitWaiters(f.key, 1)
		f.requireRefused(rw.TryRLock(f.ctx))
		early, earlyLease := f.startShare(2, rw.RLock)
		_, lateLease := f.startShare(3, rw.RLock)
		lastWriter := f.startLock(f.newMutex())
		f.awaitWaiters(f.key, 4)

		f.requireNoError(reader.Release(f.ctx))
		f.requireNoError(writer.promptResult())
		early.requireBlocked()
		f.requireNoError(rw.Unlock(f.ctx))
		first, second := earlyLease(), lateLease()
		f.requireNoError(first.Release(f.ctx))
		lastWriter.requireBlocked()
		f.requireNoError(second.Release(f.ctx))
		f.requireNoError(lastWriter.promptResult())
	})
}

func TestDeadReaderLapsesWhileLiveOnesStay(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		dying := f.newManager(watchlock.WithTTL(shortTTL))
		dead := f.mustAcquire(dying.RWMutex(f.key).RLock(f.ctx))
		live := f.mustAcquire(f.newManager(watchlock.WithTTL(shortTTL)).RWMutex(f.key).RLock(f.ctx))
		f.requireNoError(dying.Close())
		watcher := f.newManager()
		f.eventually("the dead reader lapses", func() bool {
			state, _ := watcher.Inspect(f.ctx, f.key)
			return len(state.Holders) == 1
		})
		f.awaitRenewal(live)
		f.requireKeyTaken()
		f.requireNoError(live.Release(f.ctx))
		f.requireKeyFree(f.key)
		f.requireErrorIs(dead.Release(f.ctx), watchlock.ErrLost)
	})
}

func TestSemaphoreNeverExceedsItsSize(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		room := &occupancy{limit: 5}
		var turns []func() error
		for _, weight := range []int{1, 1, 2, 3, 5} {
			sem := f.newManager().Semaphore(f.key, 5)
			turns = append(turns, func() error { return sem.Do(f.ctx, weight, room.visit(weight)) })
		}
		f.runEachTenTimes(turns...)
		f.require(f.redis.Exists(f.ctx, f.key).Val() == 0, "permits were left behind")
	})
}

func TestLargeRequestIsNotStarved(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		sem := f.newManager(watchlock.WithTTL(time.Hour), watchlock.WithPollInterval(time.Hour)).Semaphore(f.key, 3)
		small := f.mustAcquire(sem.Acquire(f.ctx, 1))
		ctx, cancel := context.WithCancel(f.ctx)
		impatient, _ := f.startShare(1, func(context.Context) (*watchlock.Lease, error) { return sem.Acquire(ctx, 3) })
		f.requireRefused(sem.TryAcquire(f.ctx, 1))
		behind, behindLease := f.startShare(2, func(ctx context.Context) (*watchlock.Lease, error) { return sem.Acquire(ctx, 2) })
		_, largeLease := f.startShare(3, func(ctx context.Context) (*watchlock.Lease, error) { return sem.Acquire(ctx, 3) })
		behind.requireBlocked()

		cancel() // which lets in the request behind it
		f.requireErrorIs(impatient.promptResult(), context.Canceled)
		f.requireNoError(behindLease().Release(f.ctx))
		f.requireRefused(sem.TryAcquire(f.ctx, 1))
		f.requireNoError(small.Release(f.ctx))
		token := largeLease().Token()
		state := f.inspect(f.key)
		f.require(state.Kind == watchlock.KindSemaphore && state.Size == 3 && len(state.Holders) == 1 &&
			state.Holders[0].Weight == 3 && state.Holders[0].Token == token, "got %+v", state)
	})
}

func TestDeadHoldersPermitsReturn(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		dying := f.newManager(watchlock.WithTTL(shortTTL))
		f.mustAcquire(dying.Semaphore(f.key, 4).Acquire(f.ctx, 3))
		sem := f.newManager(watchlock.WithTTL(time.Hour), watchlock.WithPollInterval(time.Hour)).Semaphore(f.key, 4)
		f.mustAcquire(sem.Acquire(f.ctx, 1))
		f.requireNoError(dying.Close())
		f.mustAcquire(sem.Acquire(f.ctx, 3))
		f.requireRefused(sem.TryAcquire(f.ctx, 1))
	})
}

func TestAnotherSizeIsAnError(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		m := f.newManager()
		f.mustAcquire(m.Semaphore(f.key, 3).Acquire(f.ctx, 1))
		_, err := m.Semaphore(f.key, 4).Acquire(f.ctx, 1)
		f.requireErrorContains(err, "size 3, not 4")
		_, err = m.RWMutex(f.key).RLock(f.ctx)
		f.requireErrorContains(err, "size 3, not 0")
		f.requireKeyTaken()
	})
}

func TestSharedHoldsCanBeRevokedAndKept(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		m := f.newManager(watchlock.WithTTL(shortTTL), watchlock.WithFencing())
		sem := m.Semaphore(f.key, 5)
		revoked, bystander := f.mustAcquire(sem.Acquire(f.ctx, 3)), f.mustAcquire(sem.Acquire(f.ctx, 2))
		f.require(bystander.Fence() > revoked.Fence() && revoked.Fence() > 0, "the fences did not rise")
		f.requireNoError(m.Revoke(f.ctx, f.key, revoked.Token()))
		f.requireRefused(sem.TryAcquire(f.ctx, 1))
		f.awaitLeaseEnd(revoked, watchlock.ErrLost)
		f.requireErrorIs(revoked.Release(f.ctx), watchlock.ErrLost)

		f.requireNoError(f.mustAcquire(m.Semaphore(f.key, 5, watchlock.WithMinHold(time.Hour)).TryAcquire(f.ctx, 3)).Release(f.ctx))
		f.requireRefused(sem.TryAcquire(f.ctx, 1))
		f.requireNoError(bystander.Release(f.ctx))
		f.requireRefused(sem.TryAcquire(f.ctx, 3))
		f.mustAcquire(sem.TryAcquire(f.ctx, 2))
	})
}

func TestMoreReadersThanOneScriptCallServesAllGetIn(t *testing.T) {
	onRedis(t, func(f *fixture) {
		const readers = 450
		rw := f.newManager(watchlock.WithTTL(time.Hour), watchlock.WithPollInterval(time.Hour)).RWMutex(f.key)
		f.mustLock(rw.Mutex)
		var calls []*call
		for range readers {
			calls = append(calls, f.startCall(func() error {
				_, err := rw.RLock(f.ctx)
				return err
			}))
		}
		f.awaitWaiters(f.key, readers)
		f.requireNoError(rw.Unlock(f.ctx))
		for _, c := range calls {
			f.requireNoError(c.awaitResult())
		}
	})
}

// addDeadSharers leaves n holders of a shared lock, who lapse a millisecond apart.
// A script may then meet the key in its last millisecond, when setting its expiry
// deletes it. The tests repeat, because a real clock must tick at the right moment.
func (f *fixture) addDeadSharers(key string, size, n int) {
	for i := range n {
		f.requireNoError(f.redis.Eval(f.ctx, scripts.Acquire, []string{key}, fmt.Sprint("dead", i), 30+i, "size", size).Err())
	}
}

func TestWriterEntersAsTheLastDeadReaderLapses(t *testing.T) {
	onRedis(t, func(f *fixture) {
		mu := f.newMutex()
		for range 30 {
			f.addDeadSharers(f.key, 0, 3)
			f.requireNoError(mu.Do(f.ctx, func(context.Context) error { return nil }))
		}
	})
}

func TestNoPermitLeaksAsTheLastDeadHolderLapses(t *testing.T) {
	onRedis(t, func(f *fixture) {
		sem := f.newManager().Semaphore(f.key, 2)
		for range 40 {
			f.addDeadSharers(f.key, 2, 2)
			first := f.mustAcquire(sem.Acquire(f.ctx, 1))
			second := f.mustAcquire(sem.Acquire(f.ctx, 1))
			f.requireNoError(first.Release(f.ctx))
			f.requireNoError(second.Release(f.ctx))
		}
	})
}
