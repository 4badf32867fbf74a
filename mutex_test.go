package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

func TestHoldersNeverOverlap(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		room := &occupancy{limit: 1}
		var turns []func() error
		for range 3 {
			mu := f.newMutex(watchlock.WithPollInterval(50 * time.Millisecond))
			turn := func() error { return mu.Do(f.ctx, room.visit(1)) }
			turns = append(turns, turn, turn) // two goroutines share each value
		}
		f.runEachTenTimes(turns...)
	})
}

func TestContextBoundsTheWaitNotTheHold(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		type name struct{}
		ctx, cancel := context.WithCancel(context.WithValue(f.ctx, name{}, "kept"))
		mu := f.newMutex(watchlock.WithTTL(shortTTL))
		f.requireNoError(mu.Lock(ctx))
		cancel()
		f.awaitRenewal(mu.Lease())
		f.require(mu.Lease().Context().Value(name{}) == "kept", "the lease lost the context's value")

		began := time.Now()
		ctx, cancel = context.WithTimeout(f.ctx, 50*time.Millisecond)
		defer cancel()
		rival := f.newMutex()
		f.requireErrorIs(rival.Lock(ctx), context.DeadlineExceeded)
		f.requireElapsed(began, 50*time.Millisecond)
		f.awaitLeaseEnd(rival.Lease(), watchlock.ErrNotHeld)
		f.requireErrorIs(rival.Unlock(f.ctx), watchlock.ErrNotHeld)
	})
}

func TestUnlockReportsALossThatNobodyNoticed(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		mu := f.mustLock(f.newMutex(watchlock.WithTTL(time.Hour)))
		f.deleteKey(f.key)
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
	})
}

func TestUnlockWithAnEndedContextReleases(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		mu := f.mustLock(f.newMutex())
		lease := mu.Lease()
		ctx, cancel := context.WithCancel(f.ctx)
		cancel()
		f.requireNoError(mu.Unlock(ctx))
		f.awaitLeaseEnd(lease, watchlock.ErrNotHeld)
		f.requireKeyFree(f.key)
	})
}

func TestLateUnlockCannotFreeAnotherGoroutine(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		mu := f.mustLock(f.newMutex(watchlock.WithTTL(shortTTL)))
		f.deleteKey(f.key)
		f.awaitLeaseEnd(mu.Lease(), watchlock.ErrLost)

		f.requireErrorIs(mu.TryLock(f.ctx), watchlock.ErrLocked)
		second := f.startLock(mu)
		second.requireBlocked()
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
		f.requireNoError(second.promptResult())
		f.requireKeyTaken()
		f.requireNoError(mu.Unlock(f.ctx))
	})
}

func TestOldLeaseCannotReleaseANewHold(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		mu := f.mustLock(f.newMutex())
		old := mu.Lease()
		f.requireNoError(old.Release(f.ctx))
		f.mustLock(mu)
		f.requireErrorIs(old.Release(f.ctx), watchlock.ErrNotHeld)
		f.require(old.Token() != mu.Lease().Token(), "a token was used twice")
		f.requireNoError(mu.Unlock(f.ctx))
	})
}

func TestDoCoversWorkAfterCancellation(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		ctx, cancel := context.WithCancel(f.ctx)
		f.requireNoError(f.newMutex(watchlock.WithTTL(shortTTL)).Do(ctx, func(ctx context.Context) error {
			cancel()
			f.requireErrorIs(ctx.Err(), context.Canceled)
			lease, _ := watchlock.FromContext(ctx)
			f.awaitRenewal(lease)
			f.requireKeyTaken()
			return nil
		}))
		f.requireKeyFree(f.key)
	})
}

func TestDoReportsLossEvenIfWorkSucceeds(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		mu := f.newMutex(watchlock.WithTTL(shortTTL))
		for _, result := range []error{nil, errors.New("the work's own")} {
			err := mu.Do(f.ctx, func(ctx context.Context) error {
				f.deleteKey(f.key)
				f.await("the work is told", ctx.Done())
				f.requireErrorIs(context.Cause(ctx), watchlock.ErrLost)
				return result
			})
			f.requireErrorIs(err, watchlock.ErrLost)
			f.require(result == nil || errors.Is(err, result), "Do dropped the work's error: %v", err)
		}
	})
}

func TestDoReleasesOnPanic(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		defer func() {
			f.require(recover() == "boom", "the panic did not come through")
			f.requireKeyFree(f.key)
		}()
		_ = f.newMutex().Do(f.ctx, func(context.Context) error { panic("boom") })
	})
}

func TestCloseEndsLeasesAndWaitersButKeepsKeys(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager()
		mu := f.mustLock(m.Mutex(f.key))
		remote, local := f.startLock(m.Mutex(f.key)), f.startLock(mu)
		remote.requireBlocked()

		f.requireNoError(m.Close())
		f.requireErrorIs(context.Cause(mu.Lease().Context()), watchlock.ErrClosed)
		f.requireErrorIs(remote.promptResult(), watchlock.ErrClosed)
		f.requireErrorIs(local.promptResult(), watchlock.ErrClosed)
		f.requireErrorIs(m.Mutex(f.key+":other").Lock(f.ctx), watchlock.ErrClosed)
		f.requireKeyTaken()

		f.requireNoError(mu.Unlock(f.ctx))
		f.requireKeyFree(f.key)
	})
}

func TestNestedLockFailsAtOnce(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager()
		mu := m.Mutex(f.key)
		var stale context.Context
		f.requireNoError(mu.Do(f.ctx, func(ctx context.Context) error {
			stale = context.WithoutCancel(ctx)
			f.requireErrorContains(mu.Lock(ctx), "not reentrant")
			return m.Mutex(f.key+":inner").Do(ctx, func(ctx context.Context) error {
				f.requireErrorContains(m.MultiMutex([]string{"elsewhere", f.key}).Lock(ctx), "not reentrant")
				return nil
			})
		}))
		f.requireNoError(mu.Lock(stale))
	})
}

func TestForeignDataIsBusyAndUntouched(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager()
		for _, write := range [][]any{{"set", "value"}, {"hset", "field", "1"}, {"zadd", 1, "member"}, {"rpush", "item"}} {
			key := fmt.Sprint(f.key, ":", write[0])
			for _, store := range f.stores {
				f.requireNoError(store.Do(f.ctx, append([]any{write[0], key}, write[1:]...)...).Err())
			}
			f.requireErrorIs(m.Mutex(key).TryLock(f.ctx), watchlock.ErrLocked)
			f.requireErrorIs(m.Release(f.ctx, key, "member"), watchlock.ErrNotHeld)
			f.requireErrorIs(m.Revoke(f.ctx, key, "member"), watchlock.ErrNotHeld)
			if !f.quorum {
				_, err := m.RWMutex(key).TryRLock(f.ctx)
				f.requireErrorIs(err, watchlock.ErrLocked)
			}
			state, err := m.Inspect(f.ctx, key)
			f.requireNoError(err)
			f.require(state.Kind == watchlock.KindForeign && state.TTL < 0, "after %v the key is %+v", write, state)
		}
		f.require(f.redis.Get(f.ctx, f.key+":set").Val() == "value", "the string changed")
		members := f.redis.ZRangeWithScores(f.ctx, f.key+":zadd", 0, -1).Val()
		f.require(len(members) == 1 && members[0] == redis.Z{Score: 1, Member: "member"}, "the sorted set is now %v", members)
		for state, err := range m.List(f.ctx, f.key+":*") {
			f.Fatalf("List showed data: %+v, %v", state, err)
		}
	})
}

func TestKeysMayHoldAnyBytes(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		holders, waiters := f.newManager(), f.newManager(watchlock.WithLabel("a b\x00\n%s@'"))
		for _, suffix := range []string{"\x00\xff\r\n", " ']] --", "{", "}", "{}", "}{", "{}{tag}", "{tag}", "ключ"} {
			key := f.key + suffix
			holder, waiter := f.mustLock(holders.Mutex(key)), waiters.Mutex(key)
			f.requireErrorIs(waiter.TryLock(f.ctx), watchlock.ErrLocked)
			waiting := f.startLock(waiter)
			if !f.quorum {
				f.awaitWaiters(key, 1)
			}
			f.requireNoError(holder.Unlock(f.ctx))
			f.requireNoError(waiting.awaitResult())
			f.requireNoError(waiter.Unlock(f.ctx))
		}
	})
}

func TestMinHoldRunsACronJobOnce(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		runs := 0
		job := func(context.Context) error { runs++; return nil }
		f.requireNoError(f.newMutex(watchlock.WithMinHold(time.Hour)).TryDo(f.ctx, job))
		for range 2 {
			f.requireErrorIs(f.newMutex(watchlock.WithMinHold(time.Hour)).TryDo(f.ctx, job), watchlock.ErrLocked)
		}
		f.require(runs == 1, "the job ran %d times", runs)
		f.require(f.inspect(f.key).Holders[0].Status == watchlock.StatusCooling, "the key is not cooling")

		// After the minimum the key frees, however long the TTL was.
		const minimum = 300 * time.Millisecond
		mu := f.newManager().Mutex(f.key+":short", watchlock.WithTTL(time.Hour), watchlock.WithMinHold(minimum))
		began := time.Now()
		f.requireNoError(mu.Do(f.ctx, job))
		f.mustLock(mu)
		f.require(time.Since(began) >= minimum, "the key was free after %v", time.Since(began))
	})
}

func TestMinHoldSurvivesRenewalAndCrash(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager(watchlock.WithTTL(shortTTL), watchlock.WithMinHold(time.Hour))
		keys := []string{f.key + ":a", f.key + ":b"}
		f.awaitRenewal(f.mustLock(m.Mutex(f.key)).Lease())
		f.mustLock(m.MultiMutex(keys))
		f.requireNoError(m.Close())
		for _, key := range append(keys, f.key) {
			lasting := 0
			for _, store := range f.stores {
				if store.PTTL(f.ctx, key).Val() > time.Hour/2 {
					lasting++
				}
			}
			f.require(lasting > len(f.stores)/2, "%s would not last its minimum hold", key)
		}
	})
}

func TestMaxHoldEndsAHungHolder(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		const maximum = shortTTL / 2
		began := time.Now()
		hung := f.mustLock(f.newMutex(watchlock.WithTTL(shortTTL), watchlock.WithMaxHold(maximum)))
		latest := time.Now().Add(maximum)
		f.awaitLeaseEnd(hung.Lease(), watchlock.ErrLost)
		f.requireErrorContains(context.Cause(hung.Lease().Context()), "maximum hold")
		f.requireElapsed(began, maximum)
		f.requireBetween("the deadline", hung.Lease().Deadline(), began.Add(maximum), latest)
		f.mustLock(f.newMutex()) // so renewal has stopped
		f.requireErrorIs(hung.Unlock(f.ctx), watchlock.ErrLost)
	})
}

func TestLeadContendsAgainAfterLoss(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		finished := errors.New("finished")
		terms := 0
		err := f.newMutex(watchlock.WithTTL(shortTTL)).Lead(f.ctx, func(ctx context.Context) error {
			if terms++; terms == 2 {
				return finished
			}
			f.deleteKey(f.key)
			f.await("the leader is told", ctx.Done())
			return ctx.Err()
		})
		f.requireErrorIs(err, finished)
		f.require(terms == 2 && !errors.Is(err, watchlock.ErrLost), "after %d terms Lead returned %v", terms, err)
		f.requireKeyFree(f.key)
	})
}

func TestLeadEndsWithItsContext(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		ctx, cancel := context.WithCancel(f.ctx)
		leader, follower := f.newMutex(), f.newMutex()
		f.requireErrorIs(leader.Lead(ctx, func(ctx context.Context) error {
			waiting := f.startCall(func() error {
				return follower.Lead(context.WithoutCancel(ctx), func(context.Context) error { return nil })
			})
			waiting.requireBlocked()
			f.Cleanup(func() { f.requireNoError(waiting.awaitResult()) })
			cancel()
			return ctx.Err()
		}), context.Canceled)
		f.requireErrorIs(leader.Lead(ctx, func(context.Context) error { return nil }), context.Canceled)
	})
}

func TestLeadOutlastsAnOutage(t *testing.T) {
	inBubble(t, func(f *fixture) {
		failures := make(chan struct{}, 100)
		m, proxy := f.newProxiedManager(watchlock.WithTTL(shortTTL), watchlock.WithObserver(func(_ context.Context, e watchlock.Event) {
			if e.Kind == watchlock.EventAcquireFailed {
				failures <- struct{}{}
			}
		}))
		proxy.Refuse(true)
		leading := f.startCall(func() error { return m.Mutex(f.key).Lead(f.ctx, func(context.Context) error { return nil }) })
		f.await("a Lock has given up", failures)
		proxy.Refuse(false)
		f.requireNoError(leading.awaitResult())
	})
}

// This meets a key in its last millisecond, when setting its expiry deletes it in
// mid-script. It repeats, because a real clock must tick at the right moment.
func TestUnlockAsTheMinimumHoldEndsLeavesNoKeyForEver(t *testing.T) {
	onRedis(t, func(f *fixture) {
		m := f.newManager(watchlock.WithMinHold(time.Millisecond))
		for i := range 3000 {
			f.requireNoError(f.mustLock(m.Mutex(fmt.Sprint(i))).Unlock(f.ctx))
		}
		f.awaitNoKeys()
	})
}
