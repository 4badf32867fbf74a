package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
)

type doFunc = func(context.Context, func(context.Context) error) error

// doFuncs returns the Do of each kind of lock on the fixture's key that the deployment has.
func (f *fixture) doFuncs(m *watchlock.Manager, opts ...watchlock.Option) map[string]doFunc {
	kinds := map[string]doFunc{
		"mutex":      m.Mutex(f.key, opts...).Do,
		"multimutex": m.MultiMutex([]string{f.key, "{other}" + f.key}, opts...).Do,
	}
	if !f.quorum {
		kinds["reader"] = m.RWMutex(f.key, opts...).RDo
		kinds["semaphore"] = func(ctx context.Context, fn func(context.Context) error) error {
			return m.Semaphore(f.key, 3, opts...).Do(ctx, 2, fn)
		}
	}
	return kinds
}

func untilCancelled(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func TestWorkThatStopsReportingLosesItsLock(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		const timeout = 200 * time.Millisecond
		for kind, do := range f.doFuncs(f.newManager(), watchlock.WithProgressTimeout(timeout)) {
			err := do(f.ctx, func(ctx context.Context) error {
				time.Sleep(timeout / 4)
				reported := time.Now()
				watchlock.Progress(ctx)
				if ctx.Err() == nil { // a slow machine may have used the timeout up
					<-ctx.Done()
					f.requireElapsed(reported, timeout)
				}
				f.requireErrorIs(context.Cause(ctx), watchlock.ErrStalled)
				watchlock.Progress(ctx)
				f.require(!watchlock.Holding(ctx, f.key), "%s: late progress revived the lease", kind)
				return nil
			})
			f.require(errors.Is(err, watchlock.ErrLost) && errors.Is(err, watchlock.ErrStalled), "%s: got %v", kind, err)
		}
	})
}

func TestRivalEntersWithinATTLOfAStall(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		const timeout = time.Second
		began := time.Now()
		hung := f.mustLock(f.newMutex(watchlock.WithTTL(shortTTL), watchlock.WithProgressTimeout(timeout))).Lease()
		f.mustLock(f.newMutex())
		f.requireErrorIs(context.Cause(hung.Context()), watchlock.ErrStalled)
		f.require(!f.bubble || time.Since(began) <= timeout+shortTTL, "the rival entered after %v", time.Since(began))
	})
}

func TestProgressKeepsEveryEnclosingLeaseAndTheWaitDoesNotCount(t *testing.T) {
	test := func(f *fixture) {
		m := f.newManager(watchlock.WithProgressTimeout(time.Second))
		for kind, do := range f.doFuncs(m) {
			f.crash(3*time.Second, func(m *watchlock.Manager) error { return m.Mutex(f.key).Lock(context.Background()) })
			err := do(context.Background(), func(ctx context.Context) error {
				return m.Mutex("inner", watchlock.WithProgressTimeout(0)).Do(ctx, func(ctx context.Context) error {
					for range 10 {
						time.Sleep(time.Second - time.Millisecond)
						watchlock.Progress(ctx)
					}
					return nil
				})
			})
			f.require(err == nil, "%s: %v", kind, err)
		}
	}
	inBubble(t, test)
	inQuorumBubble(t, test)
}

func TestProgressDoesNotOutlastTheMaximumHold(t *testing.T) {
	inBubble(t, func(f *fixture) {
		began := time.Now()
		err := f.newMutex(watchlock.WithProgressTimeout(time.Second), watchlock.WithMaxHold(30*time.Second)).Do(f.ctx, func(ctx context.Context) error {
			for ; ctx.Err() == nil; f.sleep(time.Second / 2) {
				watchlock.Progress(ctx)
			}
			return nil
		})
		f.require(errors.Is(err, watchlock.ErrLost) && !errors.Is(err, watchlock.ErrStalled), "got %v", err)
		f.requireElapsed(began, 30*time.Second)
	})
}

func TestProgressAllocatesAndSendsNothing(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(watchlock.WithProgressTimeout(time.Minute))
		inner := m.Mutex("inner")
		f.requireNoError(inner.Lock(f.mustLock(m.Mutex(f.key)).Lease().Context()))
		ctx, requests := inner.Lease().Context(), proxy.Counter("eval")
		allocations := testing.AllocsPerRun(1000, func() {
			watchlock.Progress(ctx)
			watchlock.Progress(f.ctx) // it has no lease
		})
		f.settle()
		f.require(allocations == 0 && requests() == 0, "%v allocations and %d requests", allocations, requests())
	})
}

func TestHoldingSeesLiveLeasesAtAnyDepth(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m, inner := f.newManager(), "{inner}"+f.key
		f.require(!watchlock.Holding(f.ctx, f.key), "a plain context holds the key")
		for kind, do := range f.doFuncs(m) {
			var deepest context.Context
			f.requireNoError(do(f.ctx, func(outer context.Context) error {
				err := m.Mutex(inner).Do(outer, func(ctx context.Context) error {
					deepest = context.WithoutCancel(ctx)
					f.require(watchlock.Holding(ctx, f.key) && watchlock.Holding(ctx, inner), "%s: a held key is not seen", kind)
					f.require(watchlock.Holding(ctx, "{other}"+f.key) == (kind == "multimutex"), "%s: wrong about the second key", kind)
					f.require(!watchlock.Holding(outer, inner), "%s: the outer context holds the inner key", kind)
					return nil
				})
				f.require(watchlock.Holding(deepest, f.key) && !watchlock.Holding(deepest, inner), "%s: wrong after the inner release", kind)
				return err
			}))
			f.require(!watchlock.Holding(deepest, f.key), "%s: a released key is held", kind)
		}
	})
}

func TestHealthFailsFromATTLAfterALossUntilTheRelease(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager(watchlock.WithTTL(shortTTL))
		for kind, do := range f.doFuncs(m) {
			_ = do(f.ctx, func(ctx context.Context) error { // ErrLost
				f.requireNoError(m.Health())
				lease, _ := watchlock.FromContext(ctx)
				evicted := time.Now()
				f.awaitSameValue(f.key)
				f.requireNoError(m.Revoke(f.ctx, f.key, lease.Token()))
				f.awaitPromptLoss(lease)
				f.eventually("Health fails", func() bool { return m.Health() != nil })
				f.require(time.Since(evicted) >= shortTTL, "%s: Health failed after only %v", kind, time.Since(evicted))
				f.require(!f.bubble || time.Since(evicted) <= shortTTL+noticeWithin, "%s: Health failed after %v", kind, time.Since(evicted))
				f.requireErrorContains(m.Health(), f.key)
				return nil
			})
			f.requireNoError(m.Health())
		}
	})
}

func TestHealthCountsEveryOverdueHoldEvenIfNobodyAskedForItsContext(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m := f.newManager()
		var locks []*watchlock.Mutex
		for i := range 40 {
			locks = append(locks, f.mustLock(m.Mutex(fmt.Sprint(i))))
		}
		f.requireNoError(f.redis.FlushAll(f.ctx).Err())
		f.sleep(30 * time.Second)
		for i, mu := range locks {
			f.requireErrorContains(m.Health(), fmt.Sprintf("holds: %d)", len(locks)-i))
			f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
		}
		f.requireNoError(m.Health())
	})
}

func TestOutageAloneDoesNotFailHealth(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(watchlock.WithTTL(shortTTL))
		working := f.startCall(func() error { return m.Mutex(f.key).Do(f.ctx, untilCancelled) })
		proxy.Refuse(true)
		for range 100 {
			f.sleep(shortTTL / 10)
			f.requireNoError(m.Health())
		}
		f.requireErrorIs(working.promptResult(), watchlock.ErrLost)
	})
}
