package watchlock_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

func TestHoldOutlastsItsTTL(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		mu := f.mustLock(f.newMutex(watchlock.WithTTL(shortTTL)))
		time.Sleep(shortTTL * 3 / 2)
		f.requireAlive(mu.Lease())
		f.requireKeyTaken()
		f.requireNoError(mu.Unlock(f.ctx))
		f.requireKeyFree(f.key)
	})
}

func TestDeletedKeyIsALossAndStaysDeleted(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		mu, began := f.newMutex(watchlock.WithTTL(shortTTL)), time.Now()
		f.mustLockAndListen(mu)
		f.deleteKey(f.key)
		f.awaitLeaseEnd(mu.Lease(), watchlock.ErrLost)
		f.requireErrorContains(context.Cause(mu.Lease().Context()), "deleted") // rather than timed out
		if f.bubble {
			f.requireElapsed(began, shortTTL/3) // at the next renewal
		}

		next := f.mustLock(f.newMutex())
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
		f.requireNoError(next.Unlock(f.ctx))
	})
}

func TestFixedLeaseIsNeverRenewed(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		began := time.Now()
		mu := f.mustLock(f.newMutex(watchlock.WithTTL(shortTTL), watchlock.WithoutRenewal()))
		lease, deadline := mu.Lease(), mu.Lease().Deadline()
		rival := f.startLock(f.newMutex())
		f.awaitLeaseEnd(lease, watchlock.ErrLost)
		f.requireElapsed(began, shortTTL-shortTTL/10) // the default grace
		f.requireNoError(rival.awaitResult())
		f.require(lease.Deadline().Equal(deadline), "the deadline moved")
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
	})
}

func TestHolderIsToldBeforeARivalEntersWhenTrafficIsDropped(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(watchlock.WithTTL(shortTTL), watchlock.WithGrace(shortTTL/2))
		mu := f.mustLock(m.Mutex(f.key))
		proxy.Blackhole(true)
		if f.bubble {
			f.sleep(shortTTL/2 - 1)
			f.requireAlive(mu.Lease())
			f.sleep(1)
			f.requireErrorIs(context.Cause(mu.Lease().Context()), watchlock.ErrLost)
			f.requireKeyTaken()
		}
		f.mustLock(f.newMutex(withoutPolling...))
		f.requireErrorIs(context.Cause(mu.Lease().Context()), watchlock.ErrLost)
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
	})
}

func TestLockSurvivesRefusedConnections(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const ttl = 6 * time.Second
		m, proxy := f.newProxiedManager(watchlock.WithTTL(ttl))
		mu := f.mustLock(m.Mutex(f.key))
		f.sleep(ttl / 10)
		deadline := mu.Lease().Deadline()
		proxy.Refuse(true)
		f.sleep(ttl * 4 / 10)
		f.requireTime("the deadline during the outage", mu.Lease().Deadline(), deadline)
		proxy.Refuse(false)
		f.awaitRenewal(mu.Lease())
		f.requireNoError(mu.Unlock(f.ctx))
	})
}

func TestStuckConnectionHoldsUpNeitherRenewalNorOtherLocks(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(watchlock.WithTTL(2 * shortTTL))
		stuck := proxy.Hold(faultproxy.Request, extendSHA)
		lease := f.mustLock(m.Mutex(f.key)).Lease()
		f.await("a renewal is stuck", stuck.Sprung)
		f.awaitRenewal(lease)

		// The order shows that the last did not wait for the others to time out.
		var blocked []*call
		for i := range 3 {
			key := fmt.Sprint("stuck-", i)
			trap := proxy.Hold(faultproxy.Request, key)
			blocked = append(blocked, f.startLock(m.Mutex(key)))
			f.await("an acquire is stuck", trap.Sprung)
		}
		f.mustLock(m.Mutex("unaffected"))
		blocked[0].requireBlocked()
	})
}

func TestBlockingCommandsCannotStarveRenewal(t *testing.T) {
	onRedis(t, func(f *fixture) {
		client := redis.NewClient(&redis.Options{Addr: f.servers[0].addr, PoolSize: 1})
		defer client.Close()
		m := watchlock.New(client, watchlock.WithTTL(shortTTL))
		defer m.Close()
		popping := f.startCall(func() error { return client.BLPop(f.ctx, 0, "list").Err() })
		f.eventually("the pool is full", func() bool {
			return f.redis.(*redis.Client).InfoMap(f.ctx, "clients").Item("Clients", "blocked_clients") == "1"
		})
		f.awaitRenewal(f.mustLock(m.Mutex(f.key)).Lease())
		f.requireNoError(f.redis.RPush(f.ctx, "list", "item").Err())
		f.requireNoError(popping.awaitResult())
	})
}

// holdOnlyRenewal traps the first renewal, and loses those sent in its place.
func holdOnlyRenewal(proxy *faultproxy.Proxy, target faultproxy.Target) *faultproxy.Trap {
	first := proxy.Hold(target, extendSHA)
	for range 100 {
		proxy.Lose(faultproxy.Request, extendSHA)
	}
	return first
}

func TestRenewalAnsweredAfterTheDeadlineRevivesNothing(t *testing.T) {
	inBubble(t, func(f *fixture) {
		// With this grace, the renewal is still awaited when the lease ends.
		m, proxy := f.newProxiedManager(watchlock.WithTTL(2*shortTTL), watchlock.WithGrace(shortTTL*3/4))
		renewal := holdOnlyRenewal(proxy, faultproxy.Reply)
		mu := f.mustLock(m.Mutex(f.key))
		lease := mu.Lease()
		deadline := lease.Deadline()
		f.await("the key is renewed", renewal.Sprung)
		f.awaitLeaseEnd(lease, watchlock.ErrLost)
		f.requireTime("the end of the lease", time.Now(), deadline)

		renewal.Release()
		f.settle()
		f.requireTime("the deadline", lease.Deadline(), deadline)
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
	})
}

func TestDeadlineCountsFromBeforeTheAcquireWasSent(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(watchlock.WithTTL(time.Hour))
		mu := m.Mutex(f.key)
		request := proxy.Hold(faultproxy.Request, acquireSHA)
		called := time.Now()
		locking := f.startLock(mu)
		f.await("the acquire is in flight", request.Sprung)
		f.sleep(100 * time.Millisecond)
		request.Release()
		f.requireNoError(locking.promptResult())

		const validity = time.Hour - time.Hour/10 // the default grace
		f.requireTime("the deadline", mu.Lease().Deadline(), called.Add(validity))
	})
}

func TestDeadlineCountsFromBeforeTheRenewalWasSent(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const ttl, grace = 6 * time.Second, time.Second
		m, proxy := f.newProxiedManager(watchlock.WithTTL(ttl), watchlock.WithGrace(grace))
		began := time.Now()
		lease := f.mustLockAndListen(m.Mutex(f.key))
		renewal, first := holdOnlyRenewal(proxy, faultproxy.Request), lease.Deadline()
		f.await("the renewal is in flight", renewal.Sprung)
		f.requireElapsed(began, ttl/3)
		sent := time.Now()
		f.sleep(100 * time.Millisecond)
		f.requireTime("the deadline before the answer", lease.Deadline(), first)

		renewal.Release()
		f.settle()
		f.requireTime("the deadline", lease.Deadline(), sent.Add(ttl-grace))
	})
}

// onEachLayout runs test for a lock that is stored as a string, and one stored as a set.
func onEachLayout(t *testing.T, test func(f *fixture, take func(*watchlock.Manager) *watchlock.Lease)) {
	t.Parallel()
	t.Run("exclusive", func(t *testing.T) {
		inBubbleAndOnRedis(t, func(f *fixture) {
			test(f, func(m *watchlock.Manager) *watchlock.Lease { return f.mustLock(m.Mutex(f.key)).Lease() })
		})
	})
	t.Run("shared", func(t *testing.T) {
		inBubbleAndOnRedis(t, func(f *fixture) {
			test(f, func(m *watchlock.Manager) *watchlock.Lease { return f.mustAcquire(m.RWMutex(f.key).RLock(f.ctx)) })
		})
	})
}

func TestRenewalNeverShortensAKey(t *testing.T) {
	onEachLayout(t, func(f *fixture, take func(*watchlock.Manager) *watchlock.Lease) {
		f.awaitRenewal(take(f.newManager(watchlock.WithTTL(shortTTL), watchlock.WithMinHold(time.Hour))))
		state := f.inspect(f.key)
		f.require(state.TTL > time.Hour/2 && state.Holders[0].TTL > time.Hour/2, "the renewal shortened the hold: %+v", state)
	})
}

func TestRenewalNeverCreatesAKey(t *testing.T) {
	onEachLayout(t, func(f *fixture, take func(*watchlock.Manager) *watchlock.Lease) {
		m, proxy := f.newProxiedManager(watchlock.WithTTL(shortTTL))
		request := proxy.Hold(faultproxy.Request, extendSHA)
		lease := take(m)
		f.await("a renewal is in flight", request.Sprung)
		f.deleteKey(f.key)
		request.Release()
		f.promptly("the renewal is refused", func() bool { return lease.Context().Err() != nil })
		f.awaitLeaseEnd(lease, watchlock.ErrLost)
		f.require(len(f.storedKeys()) == 0, "the renewal made %q", f.storedKeys())
	})
}

func TestRenewalThatWaitedItsTurnGivesAWholeLease(t *testing.T) {
	const longTTL, grace, maxBatches = 9 * time.Second, time.Second, 5
	inBubble(t, func(f *fixture) {
		m, hook := f.newManagerWithBlockingHook(extendSHA)
		lease := f.mustLock(m.Mutex(f.key, watchlock.WithTTL(longTTL), watchlock.WithGrace(grace))).Lease()
		renewalIsQueued := time.After(longTTL/3 + 300*time.Millisecond)
		others := 0
		f.eventually("no more renewals can leave", func() bool {
			others++
			_ = m.Mutex(fmt.Sprint(others), watchlock.WithTTL(100*time.Millisecond)).TryLock(f.ctx) // only its renewals matter
			return hook.blocked.Load() >= maxBatches
		})
		<-renewalIsQueued
		f.settle()

		before, opened := lease.Deadline(), time.Now()
		close(hook.open)
		f.eventually("the lease is renewed", func() bool { return lease.Deadline().After(before) })
		f.requireBetween("the deadline", lease.Deadline(), opened.Add(longTTL-grace), time.Now().Add(longTTL-grace))
	})
}
