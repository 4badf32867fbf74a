package watchlock_test

import (
	"context"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/keyname"
)

// threeKeys are in sorted order, and in different slots of a cluster.
func (f *fixture) threeKeys() (a, b, c string) { return "{a}" + f.key, "{b}" + f.key, "{c}" + f.key }

func TestMultiMutexTakesAllOrNone(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		a, b, c := f.threeKeys()
		m := f.newManager()
		blocker := f.mustLock(f.newManager().Mutex(c))
		mu := m.MultiMutex([]string{b, c, a, b})
		f.requireErrorIs(mu.TryLock(f.ctx), watchlock.ErrLocked)
		if !f.quorum { // where a late grant is cleaned up in the background
			f.requireKeyFree(a)
			f.requireKeyFree(b)
		}

		f.requireNoError(blocker.Unlock(f.ctx))
		f.require(f.mustLock(mu).Lease().Key() == b, "the lease's key is not the first given")
		for _, key := range []string{a, b, c} {
			f.requireErrorIs(m.Mutex(key).TryLock(f.ctx), watchlock.ErrLocked)
		}
		f.requireNoError(mu.Unlock(f.ctx))
		f.mustLock(m.MultiMutex([]string{a, b, c}, watchlock.WithTTL(time.Hour)))
	})
}

func TestMultiMutexNeverDeadlocks(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		a, b, c := f.threeKeys()
		room := &occupancy{limit: 1} // any two of the sets overlap
		var turns []func() error
		for _, keys := range [][]string{{a, b}, {b, c}, {c, a}, {c, b, a, c}} {
			mu := f.newManager().MultiMutex(keys, watchlock.WithPollInterval(50*time.Millisecond))
			turns = append(turns, func() error { return mu.Do(f.ctx, room.visit(1)) })
		}
		f.runEachTenTimes(turns...)
	})
}

func TestMultiMutexIsLostWithAnyKey(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		a, b, c := f.threeKeys()
		mu := f.mustLock(f.newManager().MultiMutex([]string{a, b, c}, watchlock.WithTTL(shortTTL)))
		f.awaitRenewal(mu.Lease())
		f.deleteKey(b)
		f.awaitLeaseEnd(mu.Lease(), watchlock.ErrLost)
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
		f.eventually("the other keys are free", func() bool {
			return f.inspect(a).Kind == watchlock.KindFree && f.inspect(c).Kind == watchlock.KindFree
		})
	})
}

func TestMultiMutexFenceOutranksAndIsWrittenBack(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		a, b, c := f.threeKeys()
		ahead := time.Now().Add(time.Hour).UnixMicro()
		f.requireNoError(f.redis.Set(f.ctx, keyname.Fence(b), ahead, time.Hour).Err())
		m := f.newManager(watchlock.WithFencing())
		mu := f.mustLock(m.MultiMutex([]string{a, b, c}))
		fence := mu.Lease().Fence()
		f.require(fence == ahead+1, "the fence is %d, want %d", fence, ahead+1)
		f.requireNoError(mu.Unlock(f.ctx))
		for _, key := range []string{a, b, c} {
			next := f.mustLock(m.Mutex(key)).Lease().Fence()
			f.require(next > fence, "the next fence of %s is %d, after %d", key, next, fence)
		}
	})
}

func TestMultiMutexStartsOverIfAKeyIsLostWhileItWaits(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		a, b, _ := f.threeKeys()
		blocker := f.mustLock(f.newManager().Mutex(b))
		mu := f.newManager().MultiMutex([]string{a, b}, watchlock.WithTTL(shortTTL))
		waiting := f.startLock(mu)
		f.awaitWaiters(b, 1)
		f.requireNoError(f.redis.Set(f.ctx, a, "an intruder", time.Hour).Err())
		f.awaitWaiters(a, 1)
		f.requireNoError(blocker.Unlock(f.ctx))
		waiting.requireBlocked()

		f.deleteKey(a)
		f.requireNoError(waiting.awaitResult())
		f.requireNoError(context.Cause(mu.Lease().Context()))
		f.requireNoError(mu.Unlock(f.ctx))
	})
}
