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

// patient waiters ask Redis again only when a message or a seen expiry tells them to.
var patient = []watchlock.Option{watchlock.WithTTL(never), watchlock.WithPollInterval(never)}

// settled waits until a single server has n waiters on the site's key and a live
// subscription, and count has stopped moving.
func (s *site) settled(n int, count func() int) {
	s.Helper()
	s.queued(s.key, n)
	s.eventually("the waiter is subscribed", func() bool { return len(s.redis.PubSubChannels(s.ctx, "*").Val()) > 0 })
	s.eventually("the waiter is quiet", func() bool {
		before := count()
		time.Sleep(500 * time.Millisecond)
		return count() == before
	})
}

func waitersAreServedInOrder(s *site) {
	holder := s.locked(s.mutex())
	shared := s.manager()
	served := make(chan int, 5)
	var calls []*call
	for i, ownTTL := range []time.Duration{never, ttl, ttl * 3 / 2, ttl, never} {
		m := shared
		if i%2 == 1 {
			m = s.manager()
		}
		mu := m.Mutex(s.key, watchlock.WithTTL(ownTTL), watchlock.WithLabel(fmt.Sprint(i)))
		calls = append(calls, s.start(func() error {
			return mu.Do(s.ctx, func(context.Context) error { served <- i; return nil })
		}))
		s.queued(s.key, i+1)
	}
	time.Sleep(2 * ttl)
	for i, waiter := range s.inspect(s.key).Waiters {
		s.assert(waiter.Label == fmt.Sprint(i) && waiter.Status == watchlock.StatusWaiting, "waiter %d shows as %+v", i, waiter)
	}
	s.ok(holder.Unlock(s.ctx))
	for i, c := range calls {
		s.ok(c.result())
		s.assert(<-served == i, "waiter %d was served out of turn", i)
	}
}

func releaseHandsOffWithoutPolling(s *site) {
	holder := s.locked(s.mutex(patient...))
	waiter := s.mutex(patient...)
	waiting := s.startLock(waiter)
	s.queued(s.key, 1)
	s.ok(holder.Unlock(s.ctx))
	s.is(holder.TryLock(s.ctx), watchlock.ErrLocked)
	s.ok(waiting.result())
	s.ok(waiter.Unlock(s.ctx))
	s.assert(s.redis.Exists(s.ctx, s.key, keyname.Queue(s.key)).Val() == 0, "keys were left behind")
}

func fenceRisesThroughHandOffs(s *site) {
	var last atomic.Int64
	var turns []func() error
	for range 3 {
		mu := s.mutex(watchlock.WithFencing())
		turns = append(turns, func() error {
			return mu.Do(s.ctx, func(context.Context) error {
				if fence := mu.Lease().Fence(); last.Swap(fence) >= fence {
					return fmt.Errorf("fence %d did not rise", fence)
				}
				return nil
			})
		})
	}
	s.repeatedly(turns...)
}

func TestHandOffNeedsNoRoundTripAndWakesOneWaiter(t *testing.T) {
	onEachServer(t, func(s *site) {
		holder := s.locked(s.mutex(patient...))
		m, proxy := s.proxied(patient...)
		requests := proxy.Counter("evalsha")
		var calls []*call
		for i := range 5 {
			calls = append(calls, s.startLock(m.Mutex(s.key)))
			s.queued(s.key, i+1)
		}
		s.settled(5, requests)
		before := requests()
		s.ok(holder.Unlock(s.ctx))
		s.ok(calls[0].result())
		calls[1].blocked()
		s.assert(requests() == before, "the waiters sent %d requests", requests()-before)
	})
}

func TestTryLockDoesNotJumpTheQueue(t *testing.T) {
	onEachServer(t, func(s *site) {
		s.ok(s.redis.Set(s.ctx, s.key, "foreign", 0).Err())
		waiting := s.startLock(s.mutex(patient...))
		s.queued(s.key, 1)
		s.erase(s.key)
		s.busy()
		s.ok(waiting.result())
	})
}

func TestCancelledWaiterLeavesTheQueue(t *testing.T) {
	onEachServer(t, func(s *site) {
		s.locked(s.mutex(patient...))
		ctx, cancel := context.WithCancel(s.ctx)
		mu := s.mutex(patient...)
		waiting := s.start(func() error { return mu.Lock(ctx) })
		s.queued(s.key, 1)
		s.assert(s.redis.PTTL(s.ctx, keyname.Queue(s.key)).Val() > 0, "the queue would never expire")
		cancel()
		s.is(waiting.result(), context.Canceled)
		s.eventually("only the lock is left", func() bool { return slices.Equal(s.keys(), []string{s.key}) })
	})
}

func TestGrantThatRacedACancellationIsPassedOn(t *testing.T) {
	onEachServer(t, func(s *site) {
		holder := s.locked(s.mutex(patient...))
		m, proxy := s.proxied(patient...)
		ctx, cancel := context.WithCancel(s.ctx)
		first := s.start(func() error { return m.Mutex(s.key).Lock(ctx) })
		s.settled(1, proxy.Counter("evalsha"))
		second := s.startLock(s.mutex(patient...))
		s.queued(s.key, 2)

		grant := proxy.Hold(faultproxy.Message, "granted")
		s.ok(holder.Unlock(s.ctx))
		s.await("the grant is on its way", grant.Sprung)
		cancel()
		s.is(first.result(), context.Canceled)
		s.ok(second.result())
		grant.Release()
	})
}

func TestGrantCountsFromTheRefreshThatArrived(t *testing.T) {
	onEachServer(t, func(s *site) {
		const ttl, grace = 3 * ttl, ttl / 4
		holder := s.locked(s.mutex(patient...))
		m, proxy := s.proxied(watchlock.WithTTL(ttl), watchlock.WithGrace(grace), watchlock.WithPollInterval(never))
		mu := m.Mutex(s.key)
		waiting := s.startLock(mu)
		s.settled(1, proxy.Counter("evalsha"))

		refresh, renewal := proxy.Hold(faultproxy.Request, acquireCall), proxy.Hold(faultproxy.Request, extendCall)
		s.await("a refresh is stuck", refresh.Sprung)
		s.ok(holder.Unlock(s.ctx))
		s.ok(waiting.result())
		deadline := mu.Lease().Deadline()
		left := s.redis.PTTL(s.ctx, s.key).Val()
		expiry := time.Now().Add(left)
		s.assert(expiry.Sub(deadline) > grace-5*time.Millisecond, "the lease ends only %v before the key", expiry.Sub(deadline))
		renewal.Release()

		// The refresh crosses the grant and even the Unlock, yet leaves nothing.
		s.ok(mu.Unlock(s.ctx))
		refresh.Release()
		s.ok(m.Close())
		s.noKeysLeft()
	})
}

func TestGrantOlderThanARefusedRefreshIsIgnored(t *testing.T) {
	onEachServer(t, func(s *site) {
		holder := s.locked(s.mutex(patient...))
		m, proxy := s.proxied(watchlock.WithTTL(never))
		requests := proxy.Counter(acquireCall)
		waiting := s.startLock(m.Mutex(s.key))
		s.settled(1, requests)

		// The grant is made and lost to an intruder, with no refresh in between.
		grant, refresh := proxy.Hold(faultproxy.Message, "granted"), proxy.Hold(faultproxy.Request, acquireCall)
		s.await("a refresh is stuck", refresh.Sprung)
		s.ok(holder.Unlock(s.ctx))
		s.await("the grant is on its way", grant.Sprung)
		s.ok(s.redis.Set(s.ctx, s.key, "an intruder", 0).Err())
		before := requests()
		refresh.Release()
		s.eventually("the waiter has heard that it is queued", func() bool { return requests() > before })
		grant.Release()
		waiting.blocked()
	})
}

func TestWaiterWakesAtTheExpiryThatItSaw(t *testing.T) {
	onEachServer(t, func(s *site) {
		s.ok(s.redis.Set(s.ctx, s.key, "a crashed holder", ttl/2).Err())
		s.locked(s.mutex(patient...))
	})
}

func TestWaiterKeepsTheExpiryThatItSawWhenTheOneAheadGetsAPermit(t *testing.T) {
	onEachServer(t, func(s *site) {
		live := s.held(s.manager().Semaphore(s.key, 2).Acquire(s.ctx, 1))
		s.ok(s.redis.Eval(s.ctx, scripts.Acquire, []string{s.key}, "dead", (2 * ttl).Milliseconds(), "size", 2).Err())
		sem := s.manager(patient...).Semaphore(s.key, 2)
		var calls []*call
		for i := range 2 {
			calls = append(calls, s.start(func() error { _, err := sem.Acquire(s.ctx, 1); return err }))
			s.queued(s.key, i+1)
			calls[i].blocked()
		}
		s.ok(live.Release(s.ctx))
		s.ok(errors.Join(calls[0].result(), calls[1].result()))
	})
}

func TestWaiterThatMissedItsGrantKeepsPollingWhenAnotherJoins(t *testing.T) {
	s := onRedis(t)
	holder, ahead := s.locked(s.mutex()), s.mutex()
	waiting := s.startLock(ahead)
	s.queued(s.key, 1)
	m := s.withoutChannels("*", watchlock.WithTTL(never))
	missing := s.startLock(m.Mutex(s.key))
	s.queued(s.key, 2)
	missing.blocked()
	s.ok(holder.Unlock(s.ctx))
	s.ok(waiting.result())
	s.ok(ahead.Unlock(s.ctx)) // which empties the queue
	s.startLock(m.Mutex(s.key))
	s.ok(missing.result())
}

func TestEachWaiterInTurnPollsForAForeignRelease(t *testing.T) {
	onEachServer(t, func(s *site) {
		s.ok(s.redis.Set(s.ctx, s.key, "foreign", 0).Err())
		m := s.manager(watchlock.WithTTL(never), watchlock.WithPollInterval(50*time.Millisecond))
		var calls []*call
		for i := range 3 {
			calls = append(calls, s.startLock(m.Mutex(s.key)))
			s.queued(s.key, i+1)
		}
		for _, c := range calls {
			c.blocked()
			s.erase(s.key)
			s.ok(c.result())
		}
	})
}

func TestReleaseBeforeTheSubscriptionIsNotMissed(t *testing.T) {
	onEachServer(t, func(s *site) {
		holder := s.locked(s.mutex(patient...))
		m, proxy := s.proxied(patient...)
		subscribe := proxy.Hold(faultproxy.Request, "subscribe")
		waiting := s.startLock(m.Mutex(s.key))
		s.queued(s.key, 1)
		s.ok(holder.Unlock(s.ctx))
		subscribe.Release()
		s.ok(waiting.result())
	})
}

func TestBrokenOrSilentSubscriptionIsReplaced(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied(patient...)
		holder, waiter := s.mutex(patient...), m.Mutex(s.key)
		for _, fault := range []func(faultproxy.Target, string) *faultproxy.Trap{proxy.Lose, proxy.Hold} {
			s.locked(holder)
			waiting := s.startLock(waiter)
			s.settled(1, proxy.Counter("evalsha"))
			grant := fault(faultproxy.Message, "granted")
			s.ok(holder.Unlock(s.ctx))
			s.await("the grant is caught", grant.Sprung)
			s.ok(waiting.result())
			s.ok(waiter.Unlock(s.ctx))
		}
	})
}

// withoutChannels returns a Manager whose user may touch only the given keys, and no channel.
func (s *site) withoutChannels(keys string, opts ...watchlock.Option) *watchlock.Manager {
	s.ok(s.redis.Do(s.ctx, "acl", "setuser", "worker", "on", ">secret", "~"+keys, "resetchannels", "+@all").Err())
	client := redis.NewClient(&redis.Options{Addr: s.addr, Username: "worker", Password: "secret"})
	s.Cleanup(func() { _ = client.Close() })
	return s.closeAtEnd(watchlock.New(client, opts...))
}

func TestWaitingWorksWithoutChannelRights(t *testing.T) {
	s := onRedis(t)
	m := s.withoutChannels("jobs:*", watchlock.WithTTL(never), watchlock.WithPollInterval(10*time.Millisecond), watchlock.WithFencing())
	room := &occupancy{limit: 1}
	turn := func() error { return m.Mutex("jobs:daily").Do(s.ctx, room.visit(1)) }
	s.repeatedly(turn, turn, turn)
}

func TestManyWaitersAreQuietOnFewConnections(t *testing.T) {
	s := onRedis(t)
	const keys, waitersEach = 10, 50
	holders := s.manager(patient...)
	m, proxy := s.proxied(watchlock.WithTTL(never))
	var group errgroup.Group
	var held []*watchlock.Mutex
	for k := range keys {
		key := fmt.Sprint(s.key, k)
		held = append(held, s.locked(holders.Mutex(key)))
		for range waitersEach {
			group.Go(func() error { return m.Mutex(key).Do(s.ctx, func(context.Context) error { return nil }) })
		}
		s.queued(key, waitersEach)
	}
	requests, subscriptions, began := proxy.Counter("evalsha"), proxy.Counter("subscribe"), time.Now()
	time.Sleep(3 * time.Second)
	// Each key is polled once a second, and each new subscription prompts every waiter once.
	sent, most := requests(), keys*(int(time.Since(began).Seconds())+2)+keys*waitersEach*(1+subscriptions())
	s.assert(sent <= most, "%d requests were sent, want at most %d", sent, most)

	for _, mu := range held {
		s.ok(mu.Unlock(s.ctx))
	}
	s.ok(group.Wait())
	s.assert(proxy.PeakConnections() <= 12, "%d connections were open at once", proxy.PeakConnections())
}

func TestUncontendedLockPublishesNothingAndMakesNoOtherKey(t *testing.T) {
	s := onRedis(t)
	mu := s.locked(s.mutex())
	s.busy()
	s.assert(slices.Equal(s.keys(), []string{s.key}), "the keys are %q", s.keys())
	s.assert(s.redis.Get(s.ctx, s.key).Val() == mu.Lease().Token(), "the value is not the token")
	s.ok(mu.Unlock(s.ctx))
	stats := s.redis.Info(s.ctx, "commandstats").Val()
	s.assert(strings.Contains(stats, "cmdstat_del") && !strings.Contains(stats, "publish") && !strings.Contains(stats, "subscribe"), "the server ran:\n%s", stats)
}

func TestRandomLockCancelAndDroppedConnectionsLeaveNothing(t *testing.T) {
	onEachServer(t, func(s *site) {
		const seed, processes, goroutines, turns = 1, 3, 3, 25
		room := &occupancy{limit: 1}
		var holds, cancellations atomic.Int64
		var group errgroup.Group
		for p := range processes {
			m, proxy := s.proxied(watchlock.WithTTL(testredis.Patience/3), watchlock.WithPollInterval(50*time.Millisecond))
			for g := range goroutines {
				random, mu := rand.New(rand.NewPCG(seed, uint64(p*goroutines+g))), m.Mutex(s.key)
				group.Go(func() error {
					for range turns {
						limit := testredis.Patience
						if random.IntN(3) == 0 {
							limit = time.Duration(random.IntN(8000)) * time.Microsecond
						}
						if random.IntN(8) == 0 {
							proxy.Cut()
						}
						ctx, cancel := context.WithTimeout(s.ctx, limit)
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
		s.ok(group.Wait())
		s.assert(holds.Load() > 0 && cancellations.Load() > 0, "%d holds and %d cancellations", holds.Load(), cancellations.Load())
		s.noKeysLeft()
	})
}
