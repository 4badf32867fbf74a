package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
	"github.com/watchlock/watchlock/internal/keyname"
)

func TestHolderIsToldBeforeARivalEntersWhenTrafficIsDropped(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied(watchlock.WithTTL(ttl), watchlock.WithGrace(ttl/2))
		mu := s.locked(m.Mutex(s.key))
		proxy.Blackhole(true)
		s.locked(s.mutex(patient...))
		s.is(context.Cause(mu.Lease().Context()), watchlock.ErrLost)
		s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
	})
}

func TestAcquireWhoseReplyIsLostSucceeds(t *testing.T) {
	onEachServer(t, func(s *site) {
		tokens := 0
		m, proxy := s.proxied(watchlock.WithTokenFunc(func() string { tokens++; return fmt.Sprint(tokens) }))
		mu := m.Mutex(s.key)
		lost := proxy.Lose(faultproxy.Reply, acquireCall)
		s.ok(mu.TryLock(s.ctx))
		s.await("a reply was lost", lost.Sprung)
		s.assert(s.redis.Get(s.ctx, s.key).Val() == "1", "the key does not hold the first token")
		s.ok(mu.Unlock(s.ctx))
	})
}

func TestReleaseWhoseReplyIsLostSucceeds(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied()
		mu, next := s.locked(m.Mutex(s.key)), s.mutex()
		waiting := s.startLock(next)
		s.queued(s.key, 1)
		lost := proxy.Lose(faultproxy.Reply, releaseCall)
		s.ok(mu.Unlock(s.ctx))
		s.await("a reply was lost", lost.Sprung)
		s.ok(waiting.result())
		s.ok(next.Unlock(s.ctx))
	})
}

func TestDetachAndResumeSurviveLostReplies(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied()
		mu := s.locked(m.Mutex(s.key))
		proxy.Lose(faultproxy.Reply, acquireCall)
		ticket, err := mu.Detach(s.ctx)
		s.ok(err)
		lost := proxy.Lose(faultproxy.Reply, resumer)
		mu = m.Mutex(s.key, watchlock.WithLabel(resumer))
		s.ok(mu.Resume(s.ctx, ticket))
		s.await("a reply was lost", lost.Sprung)
		s.ok(mu.Unlock(s.ctx))
	})
}

func TestLockCancelledInFlightReturnsAtOnceAndLeavesNothing(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied(patient...)
		for _, stuck := range []faultproxy.Target{faultproxy.Request, faultproxy.Reply} {
			trap := proxy.Hold(stuck, acquireCall)
			ctx, cancel := context.WithCancel(s.ctx)
			locking := s.start(func() error { return m.Mutex(s.key).Lock(ctx) })
			s.await("the acquire is in flight", trap.Sprung)
			cancel()
			s.is(locking.result(), context.Canceled)
			time.Sleep(100 * time.Millisecond) // for a first release to overtake it
			trap.Release()
			time.Sleep(100 * time.Millisecond) // for the acquire to land
			s.noKeysLeft()
		}
	})
}

func TestAcquireThatLandsAfterItsTimeoutIsStillCleanedUp(t *testing.T) {
	s := onRedis(t)
	m, proxy := s.proxied(watchlock.WithTTL(never), watchlock.WithFencing())
	late := proxy.Hold(faultproxy.Request, acquireCall)
	mu := s.locked(m.Mutex(s.key)) // by a second request
	s.ok(mu.Unlock(s.ctx))
	fence := s.redis.Get(s.ctx, keyname.Fence(s.key)).Val()
	late.Release()
	s.eventually("the first request lands", func() bool { return s.redis.Get(s.ctx, keyname.Fence(s.key)).Val() != fence })
	s.eventually("its key is released", func() bool { return s.redis.Exists(s.ctx, s.key).Val() == 0 })
}

func TestLockSurvivesRefusedConnections(t *testing.T) {
	onEachServer(t, func(s *site) {
		const ttl = 3 * ttl
		m, proxy := s.proxied(watchlock.WithTTL(ttl))
		mu := s.locked(m.Mutex(s.key))
		time.Sleep(ttl / 10)
		proxy.Refuse(true)
		time.Sleep(ttl * 4 / 10)
		proxy.Refuse(false)
		s.renewed(mu.Lease())
		s.ok(mu.Unlock(s.ctx))
	})
}

func TestStuckConnectionHoldsUpNeitherRenewalNorOtherLocks(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied(watchlock.WithTTL(2 * ttl))
		stuck := proxy.Hold(faultproxy.Request, extendCall)
		lease := s.locked(m.Mutex(s.key)).Lease()
		s.await("a renewal is stuck", stuck.Sprung)
		s.renewed(lease)

		// The order shows that the last did not wait for the others to time out.
		var blocked []*call
		for i := range 3 {
			key := fmt.Sprint("stuck-", i)
			trap := proxy.Hold(faultproxy.Request, key)
			blocked = append(blocked, s.startLock(m.Mutex(key)))
			s.await("an acquire is stuck", trap.Sprung)
		}
		s.locked(m.Mutex("unaffected"))
		blocked[0].blocked()
	})
}

func TestLockRidesOutAnOutageForOneTTL(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied()
		proxy.Refuse(true)
		s.is(m.Mutex(s.key).TryLock(s.ctx), syscall.ECONNREFUSED)
		began := time.Now()
		err := m.Mutex(s.key, watchlock.WithTTL(ttl)).Lock(s.ctx)
		s.is(err, syscall.ECONNREFUSED)
		s.assert(time.Since(began) >= ttl && !errors.Is(err, context.DeadlineExceeded), "after %v: %v", time.Since(began), err)

		waiting := s.startLock(m.Mutex(s.key))
		time.Sleep(ttl)
		proxy.Refuse(false)
		s.ok(waiting.result())
	})
}

func TestUnlockReturnsWhenRedisIsSilentAndReleasesLater(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied(patient...)
		mu := s.locked(m.Mutex(s.key))
		proxy.Blackhole(true)
		s.says(mu.Unlock(s.ctx), "no answer")
		s.is(mu.Unlock(s.ctx), watchlock.ErrNotHeld)
		proxy.Blackhole(false)
		s.noKeysLeft()
	})
}

func TestWaitsAreBoundedEvenIfTheClientHasNoTimeouts(t *testing.T) {
	s := onRedis(t)
	proxy := faultproxy.Start(t, s.addr)
	client := redis.NewClient(&redis.Options{Addr: proxy.Addr(), ReadTimeout: -1, WriteTimeout: -1})
	defer client.Close()
	m := watchlock.New(client, watchlock.WithTTL(ttl/2))
	s.ok(client.Ping(s.ctx).Err())
	proxy.Blackhole(true)
	s.assert(m.Mutex(s.key).Lock(s.ctx) != nil, "locked through a black hole")
	s.ok(m.Close())
	s.assert(client.Options().ReadTimeout == 0, "the client was reconfigured")
}

func TestErrorsThatWillNotPassReturnAtOnce(t *testing.T) {
	s := onRedis(t)
	s.ok(s.redis.Do(s.ctx, "acl", "setuser", "limited", "on", ">secret", "~elsewhere:*", "+@all").Err())
	for want, password := range map[string]string{"WRONGPASS": "wrong", "NOPERM": "secret"} {
		client := redis.NewClient(&redis.Options{Addr: s.addr, Username: "limited", Password: password})
		m := watchlock.New(client, patient...) // so only an immediate return ends Lock
		s.says(m.Mutex(s.key).Lock(s.ctx), want)
		s.says(m.Mutex(s.key).Lead(s.ctx, func(context.Context) error { return nil }), want)
		s.ok(client.Close())
		s.is(m.Mutex(s.key).Lock(s.ctx), redis.ErrClosed)
		s.ok(m.Close())
	}
}

func TestEverythingWorksAfterScriptFlush(t *testing.T) {
	onEachServer(t, func(s *site) {
		mu := s.mutex(watchlock.WithTTL(ttl))
		for range 2 {
			s.locked(mu)
			s.ok(s.redis.ScriptFlush(s.ctx).Err())
			s.renewed(mu.Lease())
			s.ok(s.redis.ScriptFlush(s.ctx).Err())
			s.ok(mu.Unlock(s.ctx))
		}
	})
}

func TestBlockingCommandsCannotStarveRenewal(t *testing.T) {
	s := onRedis(t)
	client := redis.NewClient(&redis.Options{Addr: s.addr, PoolSize: 1})
	defer client.Close()
	m := watchlock.New(client, watchlock.WithTTL(ttl))
	defer m.Close()
	popping := s.start(func() error { return client.BLPop(s.ctx, 0, "list").Err() })
	s.eventually("the pool is full", func() bool {
		return s.redis.(*redis.Client).InfoMap(s.ctx, "clients").Item("Clients", "blocked_clients") == "1"
	})
	s.renewed(s.locked(m.Mutex(s.key)).Lease())
	s.ok(s.redis.RPush(s.ctx, "list", "item").Err())
	s.ok(popping.result())
}

func TestConcurrentCallsShareScriptCallsAndOneBadKeyFailsAlone(t *testing.T) {
	s := onRedis(t)
	const locks = 200
	s.ok(s.redis.Set(s.ctx, keyname.Queue("bad"), "not a queue", 0).Err())
	m, proxy := s.proxied(watchlock.WithTTL(3 * ttl))
	proxy.Delay(20 * time.Millisecond)
	leases := make([]*watchlock.Lease, locks)
	var group errgroup.Group
	var bad error
	for i := range locks {
		group.Go(func() error {
			if i == locks/2 {
				bad = m.Mutex("bad").Lock(s.ctx)
			}
			return nil
		})
		group.Go(func() error {
			mu := m.Mutex(fmt.Sprint("good:", i))
			defer func() { leases[i] = mu.Lease() }()
			return mu.Lock(s.ctx)
		})
	}
	s.ok(group.Wait())
	s.says(bad, "WRONGTYPE")

	renewals := proxy.Counter(extendCall)
	s.renewed(leases[0])
	s.assert(renewals() < locks/4, "%d script calls renewed %d locks", renewals(), locks)
	releases := proxy.Counter(releaseCall)
	for _, lease := range leases {
		group.Go(func() error { return lease.Release(s.ctx) })
	}
	s.ok(group.Wait())
	s.assert(releases() < locks/4, "%d script calls released %d locks", releases(), locks)
}
