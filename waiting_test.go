package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
	"github.com/watchlock/watchlock/internal/keyname"
	"github.com/watchlock/watchlock/internal/testredis"
	"github.com/watchlock/watchlock/scripts"
)

// startSubscribedWaiter runs wait, which must be the first to wait through the
// proxy. It returns when the waiter is subscribed, and Redis has run its last request.
func (f *fixture) startSubscribedWaiter(proxy *faultproxy.Proxy, wait func() error) *call {
	f.Helper()
	subscribe := proxy.Hold(faultproxy.Request, "subscribe")
	waiting := f.startCall(wait)
	f.awaitWaiters(f.key, 1)
	// A new subscription makes the waiter ask once more, as it may have missed a message.
	refreshed := proxy.Hold(faultproxy.Reply, acquireSHA)
	subscribe.Release()
	f.await("the waiter has asked again", refreshed.Sprung)
	refreshed.Release()
	f.settle()
	return waiting
}

func TestWaitersAreServedInOrder(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		holder := f.mustLock(f.newMutex())
		shared := f.newManager()
		served := make(chan int, 5)
		var calls []*call
		for i, ownTTL := range []time.Duration{time.Hour, shortTTL, shortTTL * 3 / 2, shortTTL, time.Hour} {
			m := shared
			if i%2 == 1 {
				m = f.newManager()
			}
			mu := m.Mutex(f.key, watchlock.WithTTL(ownTTL), watchlock.WithLabel(fmt.Sprint(i)))
			calls = append(calls, f.startCall(func() error {
				return mu.Do(f.ctx, func(context.Context) error { served <- i; return nil })
			}))
			f.awaitWaiters(f.key, i+1)
		}
		time.Sleep(2 * shortTTL)
		for i, waiter := range f.inspect(f.key).Waiters {
			f.require(waiter.Label == fmt.Sprint(i) && waiter.Status == watchlock.StatusWaiting, "waiter %d shows as %+v", i, waiter)
		}
		f.requireNoError(holder.Unlock(f.ctx))
		for i, c := range calls {
			f.requireNoError(c.promptResult())
			f.require(<-served == i, "waiter %d was served out of turn", i)
		}
	})
}

func TestReleaseHandsOffWithoutPolling(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		holder := f.mustLock(f.newMutex(withoutPolling...))
		waiter := f.newMutex(withoutPolling...)
		waiting := f.startLock(waiter)
		f.awaitWaiters(f.key, 1)
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireErrorIs(holder.TryLock(f.ctx), watchlock.ErrLocked)
		f.requireNoError(waiting.promptResult())
		f.requireNoError(waiter.Unlock(f.ctx))
		f.require(f.redis.Exists(f.ctx, f.key, keyname.Queue(f.key)).Val() == 0, "keys were left behind")
	})
}

func TestFenceRisesThroughHandOffs(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		var last atomic.Int64
		var turns []func() error
		for range 3 {
			mu := f.newMutex(watchlock.WithFencing())
			turns = append(turns, func() error {
				return mu.Do(f.ctx, func(context.Context) error {
					if fence := mu.Lease().Fence(); last.Swap(fence) >= fence {
						return fmt.Errorf("fence %d did not rise", fence)
					}
					return nil
				})
			})
		}
		f.runEachTenTimes(turns...)
	})
}

func TestHandOffNeedsNoRoundTripAndWakesOneWaiter(t *testing.T) {
	inBubble(t, func(f *fixture) {
		holder := f.mustLock(f.newMutex(withoutPolling...))
		m, proxy := f.newProxiedManager(withoutPolling...)
		var calls []*call
		for i := range 5 {
			calls = append(calls, f.startLock(m.Mutex(f.key)))
			f.awaitWaiters(f.key, i+1)
		}
		requests := proxy.Counter("evalsha")
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireNoError(calls[0].promptResult())
		f.sleep(time.Second)
		for _, c := range calls[1:] {
			c.requireBlocked()
		}
		f.require(requests() == 0, "the waiters sent %d requests", requests())
	})
}

func TestTryLockDoesNotJumpTheQueue(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		f.requireNoError(f.redis.Set(f.ctx, f.key, "foreign", 0).Err())
		waiting := f.startLock(f.newMutex(withoutPolling...))
		f.awaitWaiters(f.key, 1)
		f.deleteKey(f.key)
		f.requireKeyTaken()
		f.requireNoError(waiting.promptResult())
	})
}

func TestCancelledWaiterLeavesTheQueue(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		f.mustLock(f.newMutex(withoutPolling...))
		ctx, cancel := context.WithCancel(f.ctx)
		mu := f.newMutex(withoutPolling...)
		waiting := f.startCall(func() error { return mu.Lock(ctx) })
		f.awaitWaiters(f.key, 1)
		f.require(f.redis.PTTL(f.ctx, keyname.Queue(f.key)).Val() > 0, "the queue would never expire")
		cancel()
		f.requireErrorIs(waiting.promptResult(), context.Canceled)
		f.promptly("only the lock is left", func() bool { return slices.Equal(f.storedKeys(), []string{f.key}) })
	})
}

func TestGrantThatRacedACancellationIsPassedOn(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		holder := f.mustLock(f.newMutex(withoutPolling...))
		m, proxy := f.newProxiedManager(withoutPolling...)
		ctx, cancel := context.WithCancel(f.ctx)
		first := f.startSubscribedWaiter(proxy, func() error { return m.Mutex(f.key).Lock(ctx) })
		second := f.startLock(f.newMutex(withoutPolling...))
		f.awaitWaiters(f.key, 2)

		grant := proxy.Hold(faultproxy.Message, "granted")
		f.requireNoError(holder.Unlock(f.ctx))
		f.await("the grant is on its way", grant.Sprung)
		cancel()
		f.requireErrorIs(first.promptResult(), context.Canceled)
		f.requireNoError(second.promptResult())
		grant.Release()
	})
}

func TestGrantCountsFromTheRefreshThatArrived(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const ttl, grace = 6 * time.Second, time.Second / 2
		holder := f.mustLock(f.newMutex(withoutPolling...))
		m, proxy := f.newProxiedManager(watchlock.WithTTL(ttl), watchlock.WithGrace(grace), watchlock.WithPollInterval(time.Hour))
		mu := m.Mutex(f.key)
		waiting := f.startLock(mu)
		arrived := time.Now()

		refresh, renewal := proxy.Hold(faultproxy.Request, acquireSHA), proxy.Hold(faultproxy.Request, extendSHA)
		f.await("a refresh is stuck", refresh.Sprung)
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireNoError(waiting.promptResult())
		f.requireTime("the deadline", mu.Lease().Deadline(), arrived.Add(ttl-grace))
		f.requireTime("the key's expiry", time.Now().Add(f.redis.PTTL(f.ctx, f.key).Val()), arrived.Add(ttl))
		renewal.Release()

		// The refresh crosses the grant and even the Unlock, yet leaves nothing.
		f.requireNoError(mu.Unlock(f.ctx))
		refresh.Release()
		f.requireNoError(m.Close())
		f.awaitNoKeys()
	})
}

func TestGrantOlderThanARefusedRefreshIsIgnored(t *testing.T) {
	inBubble(t, func(f *fixture) {
		holder := f.mustLock(f.newMutex(withoutPolling...))
		m, proxy := f.newProxiedManager(watchlock.WithTTL(time.Hour))
		requests := proxy.Counter(acquireSHA)
		waiting := f.startLock(m.Mutex(f.key))
		f.awaitWaiters(f.key, 1)

		// The grant is made and lost to an intruder, with no refresh in between.
		grant, refresh := proxy.Hold(faultproxy.Message, "granted"), proxy.Hold(faultproxy.Request, acquireSHA)
		f.await("a refresh is stuck", refresh.Sprung)
		f.requireNoError(holder.Unlock(f.ctx))
		f.await("the grant is on its way", grant.Sprung)
		f.requireNoError(f.redis.Set(f.ctx, f.key, "an intruder", 0).Err())
		before := requests()
		refresh.Release()
		f.eventually("the waiter has heard that it is queued", func() bool { return requests() > before })
		grant.Release()
		f.sleep(100 * time.Millisecond)
		waiting.requireBlocked()
	})
}

func TestWaiterWakesAtTheExpiryThatItSaw(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.requireNoError(f.redis.Set(f.ctx, f.key, "a crashed holder", shortTTL).Err())
		expiry := time.Now().Add(shortTTL)
		f.mustLock(f.newMutex(withoutPolling...))
		f.requireBetween("the lock", time.Now(), expiry, expiry.Add(time.Millisecond)) // a key lives through its last millisecond
	})
}

func TestWaiterKeepsTheExpiryThatItSawWhenTheOneAheadGetsAPermit(t *testing.T) {
	inBubble(t, func(f *fixture) {
		live := f.mustAcquire(f.newManager().Semaphore(f.key, 2).Acquire(f.ctx, 1))
		f.requireNoError(f.redis.Eval(f.ctx, scripts.Acquire, []string{f.key}, "dead", (2 * shortTTL).Milliseconds(), "size", 2).Err())
		expiry := time.Now().Add(2 * shortTTL)
		sem := f.newManager(withoutPolling...).Semaphore(f.key, 2)
		var calls []*call
		for i := range 2 {
			calls = append(calls, f.startCall(func() error { _, err := sem.Acquire(f.ctx, 1); return err }))
			f.awaitWaiters(f.key, i+1)
			calls[i].requireBlocked()
		}
		f.requireNoError(live.Release(f.ctx))
		f.requireNoError(calls[0].promptResult())
		f.requireNoError(calls[1].awaitResult())
		f.requireBetween("the second permit", time.Now(), expiry, expiry.Add(time.Millisecond))
	})
}

func TestWaiterThatMissedItsGrantKeepsPollingWhenAnotherJoins(t *testing.T) {
	onRedis(t, func(f *fixture) {
		holder, ahead := f.mustLock(f.newMutex()), f.newMutex()
		waiting := f.startLock(ahead)
		f.awaitWaiters(f.key, 1)
		m := f.newManagerWithoutChannels("*", watchlock.WithTTL(time.Hour))
		missing := f.startLock(m.Mutex(f.key))
		f.awaitWaiters(f.key, 2)
		missing.requireBlocked()
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireNoError(waiting.awaitResult())
		f.requireNoError(ahead.Unlock(f.ctx)) // which empties the queue
		f.startLock(m.Mutex(f.key))
		f.requireNoError(missing.awaitResult())
	})
}

func TestEachWaiterInTurnPollsForAForeignRelease(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const poll = 50 * time.Millisecond
		f.requireNoError(f.redis.Set(f.ctx, f.key, "foreign", 0).Err())
		m := f.newManager(watchlock.WithTTL(time.Hour), watchlock.WithPollInterval(poll))
		var calls []*call
		for i := range 3 {
			calls = append(calls, f.startLock(m.Mutex(f.key)))
			f.awaitWaiters(f.key, i+1)
		}
		for _, c := range calls {
			f.sleep(2 * poll)
			c.requireBlocked()
			f.deleteKey(f.key)
			f.sleep(poll)
			f.requireNoError(c.promptResult())
		}
	})
}

func TestReleaseBeforeTheSubscriptionIsNotMissed(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		holder := f.mustLock(f.newMutex(withoutPolling...))
		m, proxy := f.newProxiedManager(withoutPolling...)
		subscribe := proxy.Hold(faultproxy.Request, "subscribe")
		waiting := f.startLock(m.Mutex(f.key))
		f.awaitWaiters(f.key, 1)
		f.requireNoError(holder.Unlock(f.ctx))
		subscribe.Release()
		f.requireNoError(waiting.promptResult())
	})
}

func TestBrokenOrSilentSubscriptionIsReplaced(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		holder, waiter := f.newMutex(withoutPolling...), m.Mutex(f.key)
		for _, fault := range []func(faultproxy.Target, string) *faultproxy.Trap{proxy.Lose, proxy.Hold} {
			f.mustLock(holder)
			waiting := f.startLock(waiter)
			f.sleep(time.Second) // longer than the pause before a new subscription
			f.awaitWaiters(f.key, 1)
			grant := fault(faultproxy.Message, "granted")
			f.requireNoError(holder.Unlock(f.ctx))
			f.await("the grant is caught", grant.Sprung)
			f.requireNoError(waiting.awaitResult())
			f.requireNoError(waiter.Unlock(f.ctx))
		}
	})
}

// newManagerWithoutChannels returns a Manager whose user may touch only the given keys, and no channel.
func (f *fixture) newManagerWithoutChannels(keys string, opts ...watchlock.Option) *watchlock.Manager {
	f.requireNoError(f.redis.Do(f.ctx, "acl", "setuser", "worker", "on", ">secret", "~"+keys, "resetchannels", "+@all").Err())
	client := redis.NewClient(&redis.Options{Addr: f.servers[0].addr, Username: "worker", Password: "secret"})
	f.Cleanup(func() { _ = client.Close() })
	return f.closeAtEnd(watchlock.New(client, opts...))
}

func TestWaitingWorksWithoutChannelRights(t *testing.T) {
	onRedis(t, func(f *fixture) {
		m := f.newManagerWithoutChannels("jobs:*", watchlock.WithTTL(time.Hour), watchlock.WithPollInterval(10*time.Millisecond), watchlock.WithFencing())
		room := &occupancy{limit: 1}
		turn := func() error { return m.Mutex("jobs:daily").Do(f.ctx, room.visit(1)) }
		f.runEachTenTimes(turn, turn, turn)
	})
}

func TestManyWaitersAreQuietOnFewConnections(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		const keys, waitersEach = 10, 50
		holders := f.newManager(withoutPolling...)
		m, proxy := f.newProxiedManager(watchlock.WithTTL(time.Hour))
		var group errgroup.Group
		var held []*watchlock.Mutex
		for k := range keys {
			key := fmt.Sprint(f.key, k)
			held = append(held, f.mustLock(holders.Mutex(key)))
			for range waitersEach {
				group.Go(func() error { return m.Mutex(key).Do(f.ctx, func(context.Context) error { return nil }) })
			}
			f.awaitWaiters(key, waitersEach)
		}
		if f.bubble {
			const seconds = 3
			f.sleep(time.Second) // a waiter that joined alone polls once, even if another overtook it
			requests := proxy.Counter("evalsha")
			f.sleep(seconds * time.Second)
			f.require(requests() == keys*seconds, "%d requests were sent, want one a second for each of %d keys", requests(), keys)
		}

		for _, mu := range held {
			f.requireNoError(mu.Unlock(f.ctx))
		}
		f.requireNoError(group.Wait())
		f.require(proxy.PeakConnections() <= 12, "%d connections were open at once", proxy.PeakConnections())
	})
}

func TestUncontendedLockPublishesNothingAndMakesNoOtherKey(t *testing.T) {
	onRedis(t, func(f *fixture) {
		mu := f.mustLock(f.newMutex())
		f.requireKeyTaken()
		f.require(slices.Equal(f.storedKeys(), []string{f.key}), "the keys are %q", f.storedKeys())
		f.require(f.redis.Get(f.ctx, f.key).Val() == mu.Lease().Token(), "the value is not the token")
		f.requireNoError(mu.Unlock(f.ctx))
		stats := f.redis.Info(f.ctx, "commandstats").Val()
		f.require(strings.Contains(stats, "cmdstat_del") && !strings.Contains(stats, "publish"), "the server ran:\n%s", stats)
	})
}

func TestBriefHoldNeedsNoSubscription(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		subscriptions := proxy.Counter("subscribe")
		mu := f.mustLock(m.Mutex(f.key))
		f.sleep(10 * time.Millisecond)
		f.requireNoError(mu.Unlock(f.ctx))
		f.sleep(time.Second)
		f.require(subscriptions() == 0, "it subscribed %d times", subscriptions())
	})
}

func TestRandomLockCancelAndDroppedConnectionsLeaveNothing(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		const seed, processes, goroutines, turns = 1, 3, 3, 25
		room := &occupancy{limit: 1}
		var holds, cancellations atomic.Int64
		var group errgroup.Group
		for p := range processes {
			m, proxy := f.newProxiedManager(watchlock.WithTTL(testredis.Patience/3), watchlock.WithPollInterval(50*time.Millisecond))
			if f.bubble { // or no request would be in flight when a context ends
				proxy.Delay(time.Duration(p+1) * 100 * time.Microsecond)
			}
			for g := range goroutines {
				random, mu := rand.New(rand.NewPCG(seed, uint64(p*goroutines+g))), m.Mutex(f.key)
				group.Go(func() error {
					for range turns {
						limit := testredis.Patience
						if random.IntN(3) == 0 {
							limit = time.Duration(random.IntN(8000)) * time.Microsecond
						}
						if random.IntN(8) == 0 {
							proxy.Cut()
						}
						ctx, cancel := context.WithTimeout(f.ctx, limit)
						err := mu.Do(ctx, room.visit(1))
						cancel()
						switch {
						case err == nil:
							holds.Add(1)
						case limit < testredis.Patience && errors.Is(err, context.DeadlineExceeded):
							cancellations.Add(1)
						default:
							return err
						}
					}
					return nil
				})
			}
		}
		f.requireNoError(group.Wait())
		f.require(holds.Load() > 0 && cancellations.Load() > 0, "%d holds and %d cancellations", holds.Load(), cancellations.Load())
		f.awaitNoKeys()
	})
}
