package watchlock_test

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

// Dead waiters.

// deaths are the ways in which Redis can stop hearing from a process.
var deaths = map[string]func(*faultproxy.Proxy){
	"dead":    func(p *faultproxy.Proxy) { p.Refuse(true) },
	"frozen":  func(p *faultproxy.Proxy) { p.Delay(time.Hour) },
	"cut off": func(p *faultproxy.Proxy) { p.Blackhole(true) },
}

// A stretch is a run of like waiters in a queue.
type stretch struct {
	kind    lockKind
	n       int
	process int           // which of the doomed processes has them; 0 for a live one
	ttl     time.Duration // of doomed waiters
}

func liveWaiters(kind lockKind, n int) stretch { return stretch{kind: kind, n: n} }

// requireDeadWaitersCostLittle fills a queue, lets the doomed processes die, and
// unlocks. The lock must then never go without a live holder for more than three
// seconds, until every live waiter has had it.
func (f *fixture) requireDeadWaitersCostLittle(die func(*faultproxy.Proxy), queue []stretch) {
	const work = 100 * time.Millisecond
	holder := f.mustLock(f.newMutex())
	managers, proxies := map[int]*watchlock.Manager{0: f.newManager()}, []*faultproxy.Proxy{}
	var live []*call
	turns, queued := make(chan time.Time, 100), 0
	for _, s := range queue {
		if managers[s.process] == nil {
			m, proxy := f.newProxiedManager()
			managers[s.process], proxies = m, append(proxies, proxy)
		}
		m := managers[s.process]
		for range s.n {
			if s.process != 0 {
				go func() { _, _ = s.kind(f.ctx, m, f.key, watchlock.WithTTL(s.ttl)) }() // Close ends it
				continue
			}
			live = append(live, f.startCall(func() error {
				lease, err := s.kind(f.ctx, m, f.key)
				if err != nil {
					return err
				}
				turns <- time.Now()
				time.Sleep(work)
				return lease.Release(f.ctx)
			}))
		}
		queued += s.n
		f.awaitWaiters(f.key, queued)
	}

	f.sleep(50 * time.Millisecond) // so that the live waiters' next poll is as far off as can be
	for _, proxy := range proxies {
		die(proxy)
	}
	f.requireNoError(holder.Unlock(f.ctx))
	idleSince := time.Now()
	for i, c := range live {
		f.requireNoError(c.awaitResult())
		turn := <-turns
		f.require(turn.Sub(idleSince) <= 3*time.Second, "live waiter %d was delayed by %v", i, turn.Sub(idleSince))
		idleSince = turn.Add(work)
	}
}

func TestDeadWaitersDelayTheNextLiveOneByThreeSecondsAtMost(t *testing.T) {
	const second, usual, hour = time.Second, 20 * time.Second, time.Hour
	one, two, all := asPermits(1), asPermits(2), asPermits(3)
	for name, queue := range map[string][]stretch{
		"one with a short TTL": {{asMutex, 1, 1, second}, liveWaiters(asMutex, 1)},
		"one with a long TTL":  {{asMutex, 1, 1, hour}, liveWaiters(asMutex, 1)},
		"many of one process":  {{asMutex, 10, 1, usual}, liveWaiters(asMutex, 1)},
		"many of several":      {{asMutex, 2, 1, hour}, {asMutex, 2, 2, usual}, {asMutex, 1, 3, second}, {asMutex, 2, 1, hour}, liveWaiters(asMutex, 1)},
		"rising TTLs":          {{asMutex, 1, 1, second}, {asMutex, 1, 2, 2 * second}, {asMutex, 1, 3, hour}, liveWaiters(asMutex, 1)},
		"between live ones": {
			liveWaiters(asMutex, 1), {asMutex, 2, 1, hour}, liveWaiters(asMutex, 2), {asMutex, 2, 1, usual}, {asMutex, 1, 2, hour}, liveWaiters(asMutex, 1),
		},
		"writers ahead of readers":     {{asMutex, 2, 1, hour}, liveWaiters(asReader, 3)},
		"readers and writers by turns": {{asReader, 2, 1, hour}, {asMutex, 1, 2, hour}, {asReader, 2, 1, usual}, liveWaiters(asMutex, 1)},
		"permits":                      {{two, 3, 1, hour}, {one, 4, 2, usual}, {all, 1, 1, hour}, liveWaiters(two, 2)},
		"small permits ahead of large": {{one, 7, 1, hour}, liveWaiters(all, 1)},
	} {
		for death, die := range deaths {
			t.Run(name+"/"+death, func(t *testing.T) {
				inBubble(t, func(f *fixture) { f.requireDeadWaitersCostLittle(die, queue) })
			})
		}
	}
}

func TestMoreDeadWaitersThanOneScriptCallDropsCostNoMore(t *testing.T) {
	for name, queue := range map[string][]stretch{
		"mutexes": {{asMutex, 120, 1, time.Hour}, {asMutex, 100, 2, 20 * time.Second}, liveWaiters(asMutex, 1)},
		"readers": {{asReader, 220, 1, time.Hour}, liveWaiters(asMutex, 1)},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(f *fixture) { f.requireDeadWaitersCostLittle(deaths["dead"], queue) })
		})
	}
}

// Live waiters.

// requireGrace checks that the key outlasts the lease by at least the grace. Redis counts whole milliseconds.
func (f *fixture) requireGrace(lease *watchlock.Lease, grace time.Duration) {
	f.Helper()
	got := f.redis.PTTL(f.ctx, f.key).Val() - time.Until(lease.Deadline())
	f.require(got > grace-time.Millisecond, "the key outlasts the lease by %v, want %v", got, grace)
}

func TestHandOffAtDefaultsNeedsNoRequestKeepsTheGraceAndIsRenewedInFull(t *testing.T) {
	for _, waited := range []time.Duration{10 * time.Millisecond, 990 * time.Millisecond, 25500 * time.Millisecond} {
		t.Run(fmt.Sprint("after ", waited), func(t *testing.T) {
			forEachQueuedKind(t, func(f *fixture, acquire lockKind) {
				holder := f.mustLock(f.newMutex())
				m, proxy := f.newProxiedManager()
				var lease *watchlock.Lease
				waiting := f.startCall(func() (err error) {
					lease, err = acquire(f.ctx, m, f.key)
					return err
				})
				f.sleep(waited)
				requests := proxy.Counter("evalsha")
				f.requireNoError(holder.Unlock(f.ctx))
				f.requireNoError(waiting.promptResult())
				f.require(requests() == 0, "the waiter sent %d requests", requests())
				f.requireGrace(lease, 2*time.Second)

				f.awaitRenewal(lease)
				whole := time.Now().Add(18 * time.Second)
				f.requireBetween("the renewed deadline", lease.Deadline(), whole.Add(-5*time.Millisecond), whole)
				f.requireGrace(lease, 2*time.Second)
			})
		})
	}
}

func TestWaiterWhoseGraceLeavesTooLittleOfAHandOffConfirmsFirst(t *testing.T) {
	for _, grace := range []time.Duration{2700 * time.Millisecond, 10 * time.Second} {
		t.Run(grace.String(), func(t *testing.T) {
			inBubble(t, func(f *fixture) {
				holder := f.mustLock(f.newMutex())
				m, proxy := f.newProxiedManager(watchlock.WithGrace(grace))
				mu := m.Mutex(f.key)
				waiting := f.startLock(mu)
				confirmation := proxy.Hold(faultproxy.Request, acquireSHA)
				f.requireNoError(holder.Unlock(f.ctx))
				waiting.requireBlocked()
				confirmation.Release()
				f.requireNoError(waiting.promptResult())
				f.requireTime("the deadline", mu.Lease().Deadline(), time.Now().Add(20*time.Second-grace))
				f.requireGrace(mu.Lease(), grace)
			})
		})
	}
}

func TestWaitersKeepTheirPlacesThroughABriefOutage(t *testing.T) {
	for name, outage := range map[string]func(*faultproxy.Proxy, bool){
		"refused": (*faultproxy.Proxy).Refuse, "silent": (*faultproxy.Proxy).Blackhole,
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(f *fixture) {
				holder := f.mustLock(f.newMutex())
				cutOff, proxy := f.newProxiedManager()
				var queue []*watchlock.Mutex
				var waiting []*call
				join := func(mu *watchlock.Mutex) { queue, waiting = append(queue, mu), append(waiting, f.startLock(mu)) }
				join(cutOff.Mutex(f.key))
				join(cutOff.Mutex(f.key))
				join(f.newMutex())

				outage(proxy, true)
				f.sleep(5 * time.Second)
				join(f.newMutex())
				outage(proxy, false)
				f.sleep(5 * time.Second)
				for i, mu := range queue {
					f.requireNoError(holder.Unlock(f.ctx))
					f.requireNoError(waiting[i].promptResult())
					holder = mu
				}
			})
		})
	}
}

// Refusals that pass.

const (
	misconfReply = errorReply("MISCONF Redis is configured to save RDB snapshots, but it's currently unable to persist to disk.")
	oomReply     = errorReply("OOM command not allowed when used memory > 'maxmemory'.")
)

func forEachPassingRefusal(t *testing.T, test func(*fixture, errorReply)) {
	for name, reply := range map[string]errorReply{"MISCONF": misconfReply, "OOM": oomReply} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(f *fixture) { test(f, reply) })
			inQuorumBubble(t, func(f *fixture) { test(f, reply) })
		})
	}
}

func TestLeadOutlastsARefusalThatPasses(t *testing.T) {
	forEachPassingRefusal(t, func(f *fixture, reply errorReply) {
		m, forge := f.newForgedManager(watchlock.WithTTL(shortTTL))
		var terms atomic.Int64
		leading := f.startCall(func() error {
			return m.Mutex(f.key).Lead(f.ctx, func(ctx context.Context) error {
				if terms.Add(1) == 1 {
					<-ctx.Done()
				}
				return ctx.Err()
			})
		})
		forge(replyingFor(5*shortTTL, reply))
		f.sleep(5*shortTTL - time.Millisecond)
		leading.requireBlocked()
		f.sleep(1100 * time.Millisecond)
		f.require(leading.returned() && leading.err == nil && terms.Load() == 2, "after %d terms Lead has not finished its work", terms.Load())
	})
}

func TestPendingReleaseOutlastsARefusalThatPasses(t *testing.T) {
	forEachPassingRefusal(t, func(f *fixture, reply errorReply) {
		m, forge := f.newForgedManager(watchlock.WithTTL(time.Hour))
		mu := f.mustLock(m.Mutex(f.key))
		forge(replyingFor(15*time.Second, reply))
		err := mu.Unlock(f.ctx)
		f.requireErrorIs(err, watchlock.ErrUnavailable)
		f.requireErrorIs(err, reply)
		f.requireKeyTaken()
		f.sleep(11 * time.Second)
		f.requireKeyFree(f.key)
	})
}

func TestLockReturnsAFullServersErrorAtOnceAndRidesOutOthers(t *testing.T) {
	forEachPassingRefusal(t, func(f *fixture, reply errorReply) {
		m, forge := f.newForgedManager()
		forge(replyingFor(5*time.Second, reply))
		if locking := f.startLock(m.Mutex(f.key)); reply == oomReply {
			f.requireErrorIs(locking.promptResult(), reply)
		} else {
			f.requireNoError(locking.awaitResult())
		}
	})
}

// Work left behind.

func TestStallLeavesNoGoroutinesAndFewRequestsYetALateAcquireIsCleanedUp(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const calls, ttl = 100, 20 * time.Second
		m, proxy := f.newProxiedManager(watchlock.WithLabel("stalled"), watchlock.WithTTL(ttl))
		goroutines := runtime.NumGoroutine()
		var stuck []*faultproxy.Trap
		for range 20 { // more than there will be connections
			stuck = append(stuck, proxy.Hold(faultproxy.Request, acquireSHA))
		}
		var group errgroup.Group
		for i := range calls {
			group.Go(func() error { return m.Mutex(fmt.Sprint("key ", i)).Do(f.ctx, doNothing) })
		}
		f.sleep(3 * time.Second)
		for _, trap := range stuck[1:] {
			trap.Release()
		}
		f.requireNoError(group.Wait())
		f.settle()
		requests := proxy.Counter("@stalled")

		f.sleep(5 * time.Second)
		left := runtime.NumGoroutine() - goroutines
		f.require(left < calls/2, "%d goroutines are left, counting the server's and the proxy's", left)
		f.require(len(f.storedKeys()) == 0, "%q are left", f.storedKeys())
		stuck[0].Release()
		f.settle()
		f.require(len(f.storedKeys()) > 0, "the late acquire took nothing")
		f.sleep(ttl / 4)
		f.require(len(f.storedKeys()) == 0, "the late acquire still has %q", f.storedKeys())

		f.sleep(2 * ttl)
		f.require(requests() <= 7*calls, "%d releases followed %d calls", requests(), calls)
	})
}

// Waiting without the queue.

func TestWithoutQueueTakesNoPlaceAndPollsAtAboutTheInterval(t *testing.T) {
	test := func(f *fixture) {
		const poll, polls = 200 * time.Millisecond, 50
		holder := f.mustLock(f.newMutex(withoutPolling...))
		m, proxy := f.newProxiedManager(watchlock.WithoutQueue(), watchlock.WithPollInterval(poll))
		requests := proxy.Counter(acquireSHA)
		waiting := f.startLock(m.Mutex(f.key))
		f.sleep(polls * poll)
		f.require(requests() > polls*2/3 && requests() < polls*3/2, "%d requests in %d intervals", requests(), polls)
		f.require(slices.Equal(f.storedKeys(), []string{f.key}), "the keys are %q", f.storedKeys())

		f.requireNoError(holder.Unlock(f.ctx))
		f.require(f.valueOn(0) == "", "the key was handed to %q", f.valueOn(0))
		f.sleep(poll * 3 / 2)
		f.requireNoError(waiting.promptResult())
	}
	inBubble(t, test)
	inQuorumBubble(t, test)
}

func TestWithoutQueueDoesNotJumpTheQueueOfOthers(t *testing.T) {
	forEachQueuedKind(t, func(f *fixture, acquire lockKind) {
		f.requireNoError(f.redis.Set(f.ctx, f.key, "foreign", 0).Err())
		m := f.newManager(watchlock.WithoutQueue())
		polling := f.startCall(func() error { return errorOf(acquire(f.ctx, m, f.key)) })
		mu := f.newMutex(withoutPolling...)
		queued := f.startLock(mu)
		f.deleteKey(f.key) // which tells nobody, so the poller is the first to find it free
		f.requireNoError(queued.awaitResult())
		f.sleep(3 * time.Second)
		polling.requireBlocked()
		f.requireNoError(mu.Unlock(f.ctx))
		f.requireNoError(polling.awaitResult())
	})
}

func TestWithoutQueueWakesAtTheExpiryThatItSaw(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.requireNoError(f.redis.Set(f.ctx, f.key, "foreign", 5*time.Second).Err())
		expiry := time.Now().Add(5 * time.Second)
		f.mustLock(f.newMutex(watchlock.WithoutQueue(), watchlock.WithPollInterval(time.Hour)))
		f.requireBetween("the poller's turn", time.Now(), expiry, expiry.Add(5*time.Millisecond))
	})
}
