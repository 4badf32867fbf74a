package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

// requireMatchesOnly checks err against all the errors by which a caller chooses what to do.
func (f *fixture) requireMatchesOnly(call string, err error, want ...error) {
	f.Helper()
	others := slices.DeleteFunc([]error{
		watchlock.ErrLocked, watchlock.ErrNotHeld, watchlock.ErrLost, watchlock.ErrClosed, watchlock.ErrNotReplicated,
		watchlock.ErrUnavailable, watchlock.ErrReentrant, watchlock.ErrSizeMismatch, watchlock.ErrStalled,
		context.Canceled, context.DeadlineExceeded,
	}, func(other error) bool { return slices.Contains(want, other) })
	for _, target := range append(others, want...) {
		if got := errors.Is(err, target); got != slices.Contains(want, target) {
			f.Errorf("%s: errors.Is(%q, %q) is %v", call, fmt.Sprint(err), target, got)
		}
	}
}

// inEachOutage runs test with a Manager whose servers refuse, or go silent, once begin is called.
func inEachOutage(t *testing.T, test func(f *fixture, m *watchlock.Manager, begin func())) {
	for name, fault := range map[string]func(*faultproxy.Proxy, bool){"refused": (*faultproxy.Proxy).Refuse, "silent": (*faultproxy.Proxy).Blackhole} {
		t.Run(name, func(t *testing.T) {
			run := func(f *fixture) {
				f.ctx = f.Context() // the calls take over a minute in all
				m, proxies := f.newProxiedQuorum()
				test(f, m, func() {
					for _, proxy := range proxies {
						fault(proxy, true)
					}
				})
			}
			inBubble(t, run)
			inQuorumBubble(t, run)
		})
	}
}

func TestEveryCallReportsAnOutageAsUnavailable(t *testing.T) {
	inEachOutage(t, func(f *fixture, m *watchlock.Manager, begin func()) {
		ticket, err := f.mustLock(m.Mutex("detached")).Detach(f.ctx)
		f.requireNoError(err)
		unlocked, detached := f.mustLock(m.Mutex("a")), f.mustLock(m.Mutex("b"))
		begin()
		calls := outcomes{
			"Unlock":             unlocked.Unlock(f.ctx),
			"Detach":             errorOf(detached.Detach(f.ctx)),
			"Resume":             m.Mutex("detached").Resume(f.ctx, ticket),
			"TryLock":            m.Mutex(f.key).TryLock(f.ctx),
			"MultiMutex.TryLock": m.MultiMutex([]string{"c", "d"}).TryLock(f.ctx),
			"Release":            m.Release(f.ctx, f.key, "token"),
			"Revoke":             m.Revoke(f.ctx, f.key, "token"),
			"Inspect":            errorOf(m.Inspect(f.ctx, f.key)),
		}
		maps.Copy(calls, listCall(f.ctx, m))
		if !f.quorum {
			calls["TryRLock"] = errorOf(m.RWMutex(f.key).TryRLock(f.ctx))
			calls["Semaphore.TryDo"] = m.Semaphore(f.key, 2).TryDo(f.ctx, 1, f.mustNotRun)
		}
		for kind, do := range f.doFuncs(m) {
			calls[kind] = do(f.ctx, f.mustNotRun)
		}
		for call, err := range calls {
			f.requireMatchesOnly(call, err, watchlock.ErrUnavailable)
		}
	})
}

// requireUnavailableAtDeadline gives each call a deadline that passes before it would give up.
func (f *fixture) requireUnavailableAtDeadline(calls map[string]func(context.Context) error) {
	f.Helper()
	for name, call := range calls {
		ctx, cancel := context.WithTimeout(f.ctx, 300*time.Millisecond)
		f.requireMatchesOnly(name, call(ctx), context.DeadlineExceeded, watchlock.ErrUnavailable)
		cancel()
	}
}

func TestDeadlineThatPassesInAnOutageMatchesBoth(t *testing.T) {
	inEachOutage(t, func(f *fixture, m *watchlock.Manager, begin func()) {
		begin()
		f.requireUnavailableAtDeadline(map[string]func(context.Context) error{
			"Lock":            m.Mutex(f.key).Lock,
			"TryLock":         m.Mutex(f.key).TryLock,
			"MultiMutex.Lock": m.MultiMutex([]string{"a", "b"}).Lock,
			"Lead":            func(ctx context.Context) error { return m.Mutex(f.key).Lead(ctx, f.mustNotRun) },
			"Revoke":          func(ctx context.Context) error { return m.Revoke(ctx, f.key, "token") },
			"Release":         func(ctx context.Context) error { return m.Release(ctx, f.key, "token") },
		})
	})
}

func TestDeadlineThatEndsAnInspectionInAnOutageMatchesBoth(t *testing.T) {
	inEachOutage(t, func(f *fixture, m *watchlock.Manager, begin func()) {
		begin()
		f.requireUnavailableAtDeadline(map[string]func(context.Context) error{
			"Inspect": func(ctx context.Context) error { return errorOf(m.Inspect(ctx, f.key)) },
			"List":    func(ctx context.Context) error { return listCall(ctx, m)["List"] },
		})
	})
}

func TestUnavailableKeepsItsCauseAndSparesErrorsThatWillNotPass(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		f.requireMatchesOnly("WithReplicas", m.Mutex(f.key, watchlock.WithReplicas(1)).TryLock(f.ctx), watchlock.ErrNotReplicated, watchlock.ErrUnavailable)
		proxy.Refuse(true)
		f.requireMatchesOnly("TryLock", m.Mutex(f.key).TryLock(f.ctx), syscall.ECONNREFUSED, watchlock.ErrUnavailable)
		f.requireMatchesOnly("Inspect", errorOf(m.Inspect(f.ctx, f.key)), syscall.ECONNREFUSED, watchlock.ErrUnavailable)

		clients := f.newClients()
		closed := f.newManagerOn(clients)
		f.requireNoError(clients[0].Close())
		calls := f.acquireCalls(f.ctx, closed, f.key)
		calls["Inspect"], calls["Revoke"] = errorOf(closed.Inspect(f.ctx, f.key)), closed.Revoke(f.ctx, f.key, "token")
		maps.Copy(calls, listCall(f.ctx, closed))
		for call, err := range calls {
			f.requireMatchesOnly(call, err, redis.ErrClosed)
		}
	})
}

func TestContextThatEndsAWaitForAHolderIsNoOutage(t *testing.T) {
	test := func(f *fixture) {
		f.mustLock(f.newMutex())
		m, proxies := f.newProxiedQuorum(watchlock.WithMaxWait(time.Hour))
		for _, proxy := range proxies {
			proxy.Delay(5 * time.Millisecond)
		}
		for kind, do := range f.doFuncs(m) {
			ctx, cancel := context.WithTimeout(f.ctx, 3*time.Second)
			f.requireMatchesOnly(kind, do(ctx, f.mustNotRun), context.DeadlineExceeded)
			cancel()

			cause := errors.New("shutting down")
			ctx, stop := context.WithCancelCause(f.ctx)
			time.AfterFunc(time.Second, func() { stop(cause) })
			f.requireMatchesOnly(kind, do(ctx, f.mustNotRun), context.Canceled, cause)
		}
	}
	inBubble(t, test)
	inQuorumBubble(t, test)
}

func TestMaxWaitEndsAWaitAsLockedAndLeavesTheQueue(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		const maxWait = time.Second
		m := f.newManager(watchlock.WithMaxWait(maxWait))
		holder := f.mustLock(m.Mutex(f.key))
		calls := f.doFuncs(m)
		calls["the holder's own Mutex"], calls["unqueued"] = holder.Do, m.Mutex(f.key, watchlock.WithoutQueue()).Do
		for kind, do := range calls {
			began := time.Now()
			f.requireMatchesOnly(kind, do(f.ctx, f.mustNotRun), watchlock.ErrLocked)
			f.requireElapsed(began, maxWait)
		}
		f.awaitWaiters(f.key, 0)
		f.requireNoError(holder.Unlock(f.ctx))
	})
}

func TestMaxWaitBoundsNeitherTheWorkNorLead(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m := f.newManager(watchlock.WithMaxWait(2 * time.Second))
		work := func(ctx context.Context) error {
			time.Sleep(5 * time.Second)
			return ctx.Err()
		}
		for _, do := range f.doFuncs(m) {
			f.crash(time.Second, func(m *watchlock.Manager) error { return m.Mutex(f.key).Lock(f.ctx) })
			f.requireNoError(do(f.ctx, work))
		}
		f.crash(10*time.Second, func(m *watchlock.Manager) error { return m.Mutex(f.key).Lock(f.ctx) })
		f.requireNoError(m.Mutex(f.key).Lead(f.ctx, work))
	})
}

// lockTogether starts n calls of Lock, so long apart, and returns their results.
func (f *fixture) lockTogether(n int, apart time.Duration, mutex func() *watchlock.Mutex) []error {
	var calls sync.WaitGroup
	results := make([]error, n)
	for i := range results {
		calls.Go(func() { results[i] = mutex().Lock(f.ctx) })
		time.Sleep(apart)
	}
	calls.Wait()
	return results
}

// The time goes on waiting behind the process's other calls, and ends during a first request.
func TestMaxWaitBehindLocalRivalsIsNoOutage(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.mustLock(f.newMutex())
		m, proxy := f.newProxiedManager(watchlock.WithMaxWait(100 * time.Millisecond))
		f.requireErrorIs(m.Mutex(f.key).TryLock(f.ctx), watchlock.ErrLocked) // it connects
		proxy.Delay(5 * time.Millisecond)

		shared := m.Mutex(f.key)
		for _, err := range f.lockTogether(5, time.Millisecond, func() *watchlock.Mutex { return shared }) {
			f.requireMatchesOnly("one Mutex value", err, watchlock.ErrLocked)
		}
		f.awaitWaiters(f.key, 0)
		for _, err := range f.lockTogether(1000, 0, func() *watchlock.Mutex { return m.Mutex(f.key) }) {
			f.requireMatchesOnly("a crowd", err, watchlock.ErrLocked)
		}
		f.awaitWaiters(f.key, 0)
	})
}

func TestMaxWaitBehindLocalRivalsHidesNoOutage(t *testing.T) {
	inEachOutage(t, func(f *fixture, m *watchlock.Manager, begin func()) {
		const maxWait = 200 * time.Millisecond // shorter than a silence that counts by itself
		shared := m.Mutex(f.key, watchlock.WithMaxWait(maxWait))
		f.requireNoError(f.mustLock(shared).Unlock(f.ctx)) // it connects
		begin()

		for _, err := range f.lockTogether(5, 10*time.Millisecond, func() *watchlock.Mutex { return shared }) {
			f.requireMatchesOnly("one Mutex value", err, watchlock.ErrUnavailable)
		}
		for _, err := range f.lockTogether(400, 0, func() *watchlock.Mutex { return m.Mutex(f.key, watchlock.WithMaxWait(maxWait)) }) {
			f.requireMatchesOnly("a crowd", err, watchlock.ErrUnavailable)
		}
	})
}

// Each call gets the Mutex value with less than a round trip left, so none hears its own reply.
func TestStreamOfWaitsOnAMutexValueFollowsAnOutageBothWays(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const apart, perSecond = 4 * time.Millisecond, 250
		f.mustLock(f.newMutex())
		m, proxy := f.newProxiedManager(watchlock.WithMaxWait(200 * time.Millisecond))
		shared := m.Mutex(f.key)
		f.requireErrorIs(shared.TryLock(f.ctx), watchlock.ErrLocked) // it connects
		proxy.Delay(5 * time.Millisecond)
		time.AfterFunc(time.Second, func() { proxy.Refuse(true) })
		time.AfterFunc(3*time.Second, func() { proxy.Refuse(false) })
		time.AfterFunc(5*time.Second, func() { proxy.Blackhole(true) })

		results := f.lockTogether(7*perSecond, apart, func() *watchlock.Mutex { return shared })
		for second, want := range map[int]error{0: watchlock.ErrLocked, 2: watchlock.ErrUnavailable, 4: watchlock.ErrLocked, 6: watchlock.ErrUnavailable} {
			for _, err := range results[second*perSecond:][:perSecond/2] {
				f.requireErrorIs(err, want)
			}
		}
	})
}

func TestWaitForAMutexValueEndsAsItsFirstCallFares(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.mustLock(f.newMutex())
		m, proxy := f.newProxiedManager()
		shared := m.Mutex(f.key)
		lockBriefly := func() error {
			ctx, cancel := context.WithTimeout(f.ctx, 100*time.Millisecond)
			defer cancel()
			return shared.Lock(ctx)
		}
		proxy.Refuse(true)
		first := f.startLock(shared)
		f.sleep(time.Second)
		f.requireMatchesOnly("in the outage", lockBriefly(), context.DeadlineExceeded, watchlock.ErrUnavailable)
		proxy.Refuse(false)
		f.awaitWaiters(f.key, 1)
		f.requireMatchesOnly("after it", lockBriefly(), context.DeadlineExceeded)
		f.require(!first.returned(), "the first call has returned")
	})
}

func TestMaxWaitEndsAnOutageAsUnavailable(t *testing.T) {
	inEachOutage(t, func(f *fixture, m *watchlock.Manager, begin func()) {
		const maxWait = 3 * time.Second
		f.mustLock(f.newMutex())
		waiters := map[string]*call{}
		for kind, do := range f.doFuncs(m, watchlock.WithMaxWait(maxWait)) {
			waiters[kind] = f.startCall(func() error { return do(f.ctx, f.mustNotRun) })
		}
		f.sleep(time.Second / 2)
		begin()
		for kind, waiter := range waiters {
			f.requireMatchesOnly(kind+" that was waiting", waiter.awaitResult(), watchlock.ErrUnavailable)
		}
		for kind, do := range f.doFuncs(m, watchlock.WithMaxWait(maxWait)) {
			began := time.Now()
			f.requireMatchesOnly(kind, do(f.ctx, f.mustNotRun), watchlock.ErrUnavailable)
			f.requireElapsed(began, maxWait)
		}
	})
}

func TestMaxWaitThatEndsAmongFreeKeysIsNotLocked(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		f.requireNoError(f.mustLock(m.Mutex(f.key)).Unlock(f.ctx)) // it connects
		f.settle()
		proxy.Delay(10 * time.Millisecond)
		options := []watchlock.Option{watchlock.WithFencing(), watchlock.WithMaxWait(30 * time.Millisecond)}
		f.requireMatchesOnly("TryLock", m.MultiMutex([]string{"a", "b"}, options...).TryLock(f.ctx), watchlock.ErrUnavailable)
		f.requireMatchesOnly("Lock", m.MultiMutex([]string{"c", "d"}, options...).Lock(f.ctx), watchlock.ErrUnavailable)
	})
}

func TestWaitingForOneselfIsReentrantAndStillLocked(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager()
		for kind, do := range f.doFuncs(m) {
			f.requireNoError(do(f.ctx, func(ctx context.Context) error {
				f.requireMatchesOnly("a rival of a "+kind, m.Mutex(f.key).TryLock(f.ctx), watchlock.ErrLocked)
				f.requireMatchesOnly("a mutex in a "+kind, m.Mutex(f.key).Lock(ctx), watchlock.ErrReentrant, watchlock.ErrLocked)
				if kind != "reader" {
					f.requireMatchesOnly("a nested "+kind, do(ctx, f.mustNotRun), watchlock.ErrReentrant, watchlock.ErrLocked)
				}
				return nil
			}))
		}
	})
}

func TestAnotherSizeIsAMismatchAndStillARedisError(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		m := f.newManager()
		f.mustAcquire(m.Semaphore(f.key, 3).Acquire(f.ctx, 1))
		calls := f.semaphoreCalls(f.ctx, m.Semaphore(f.key, 4), 1)
		calls["TryDo"] = m.Semaphore(f.key, 4).TryDo(f.ctx, 1, f.mustNotRun)
		maps.Copy(calls, f.readerCalls(f.ctx, m.RWMutex(f.key, watchlock.WithResizing())))
		for call, err := range calls {
			f.requireMatchesOnly(call, err, watchlock.ErrSizeMismatch)
			f.require(redis.HasErrorPrefix(err, "WRONGSIZE"), "%s: %v hides the server's reply", call, err)
		}
	})
}
