package watchlock_test

import (
	"context"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

// validFor makes a lease last for d, on a key that stays until it is released.
// Its requests are given far longer than a short d to be answered in.
func validFor(d time.Duration) []watchlock.Option {
	return []watchlock.Option{watchlock.WithTTL(never), watchlock.WithGrace(never - d), watchlock.WithoutRenewal()}
}

// holdOnlyRenewal traps the first renewal, and loses those sent in its place.
func holdOnlyRenewal(proxy *faultproxy.Proxy, target faultproxy.Target) *faultproxy.Trap {
	first := proxy.Hold(target, extendCall)
	for range 100 {
		proxy.Lose(faultproxy.Request, extendCall)
	}
	return first
}

func TestAcquireAnsweredAfterItsValidityIsNotALock(t *testing.T) {
	onEachServer(t, func(s *site) {
		const validity = 100 * time.Millisecond
		m, proxy := s.proxied(validFor(validity)...)
		mu := m.Mutex(s.key)
		granted := proxy.Hold(faultproxy.Reply, acquireCall)
		trying := s.start(func() error { return mu.TryLock(s.ctx) })
		s.await("the key is granted", granted.Sprung)
		s.ok(s.redis.Set(s.ctx, s.key, "rival", never).Err()) // as if it had expired, and been taken
		time.Sleep(validity)
		granted.Release()

		s.is(trying.result(), watchlock.ErrLocked)
		s.is(context.Cause(mu.Lease().Context()), watchlock.ErrNotHeld)
		s.ok(m.Close()) // so the rollback has finished
		s.assert(s.redis.Get(s.ctx, s.key).Val() == "rival", "the rival's key was touched")
	})
}

func TestLockAnsweredAfterItsValidityAsksAgain(t *testing.T) {
	onEachServer(t, func(s *site) {
		const validity = 300 * time.Millisecond
		m, proxy := s.proxied(validFor(validity)...)
		mu := m.Mutex(s.key)
		asked := proxy.Counter(acquireCall)
		granted := proxy.Hold(faultproxy.Reply, acquireCall)
		locking := s.startLock(mu)
		s.await("the key is granted", granted.Sprung)
		time.Sleep(validity)
		granted.Release()

		s.ok(locking.result())
		s.assert(asked() > 1, "the late answer was taken for a lock")
		s.assert(s.redis.Get(s.ctx, s.key).Val() == mu.Lease().Token(), "the key does not hold the lease's token")
	})
}

func TestAcquireThatIsAlwaysAnsweredLateSaysSoAndLeavesNothing(t *testing.T) {
	onEachServer(t, func(s *site) {
		const validity = 20 * time.Millisecond
		m, proxy := s.proxied(validFor(validity)...)
		proxy.Delay(validity)
		s.says(m.Mutex(s.key).TryDo(s.ctx, s.mustNotRun), "too late")
		s.noKeysLeft()
	})
}

func TestRenewalAnsweredAfterTheDeadlineRevivesNothing(t *testing.T) {
	onEachServer(t, func(s *site) {
		// With this grace, the renewal is still awaited when the lease ends.
		m, proxy := s.proxied(watchlock.WithTTL(2*ttl), watchlock.WithGrace(ttl*3/4))
		renewal := holdOnlyRenewal(proxy, faultproxy.Reply)
		mu := s.locked(m.Mutex(s.key))
		lease := mu.Lease()
		deadline := lease.Deadline()
		s.await("the key is renewed", renewal.Sprung)
		s.ends(lease, watchlock.ErrLost)
		s.assert(!time.Now().Before(deadline), "the lease ended before its deadline")

		renewal.Release()
		time.Sleep(200 * time.Millisecond) // for the reply to be read
		s.assert(lease.Deadline().Equal(deadline), "the deadline moved by %v", lease.Deadline().Sub(deadline))
		s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
	})
}

func TestDeadlineCountsFromBeforeTheAcquireWasSent(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied(watchlock.WithTTL(never))
		mu := m.Mutex(s.key)
		request := proxy.Hold(faultproxy.Request, acquireCall)
		called := time.Now()
		locking := s.startLock(mu)
		s.await("the acquire is in flight", request.Sprung)
		inFlight := time.Now()
		request.Release()
		s.ok(locking.result())

		const validity = never - never/10 // the default grace
		s.between("the deadline", mu.Lease().Deadline(), called.Add(validity), inFlight.Add(validity))
	})
}

func TestDeadlineCountsFromBeforeTheRenewalWasSent(t *testing.T) {
	onEachServer(t, func(s *site) {
		const lifetime, grace = 2 * ttl, ttl / 4
		m, proxy := s.proxied(watchlock.WithTTL(lifetime), watchlock.WithGrace(grace))
		renewal := holdOnlyRenewal(proxy, faultproxy.Request)
		lease := s.locked(m.Mutex(s.key)).Lease()
		locked, first := time.Now(), lease.Deadline()
		s.await("the renewal is in flight", renewal.Sprung)
		inFlight := time.Now()
		s.assert(lease.Deadline().Equal(first), "the deadline moved before the renewal was answered")
		renewal.Release()

		s.eventually("the lease is renewed", func() bool { return lease.Deadline().After(first) })
		s.between("the deadline", lease.Deadline(), locked.Add(lifetime-grace), inFlight.Add(lifetime-grace))
	})
}

// onEachLayout runs test for a lock that is stored as a string, and one stored as a set.
func onEachLayout(t *testing.T, test func(s *site, take func(*watchlock.Manager) *watchlock.Lease)) {
	t.Parallel()
	t.Run("exclusive", func(t *testing.T) {
		onEachServer(t, func(s *site) {
			test(s, func(m *watchlock.Manager) *watchlock.Lease { return s.locked(m.Mutex(s.key)).Lease() })
		})
	})
	t.Run("shared", func(t *testing.T) {
		onEachServer(t, func(s *site) {
			test(s, func(m *watchlock.Manager) *watchlock.Lease { return s.held(m.RWMutex(s.key).RLock(s.ctx)) })
		})
	})
}

func TestRenewalNeverShortensAKey(t *testing.T) {
	onEachLayout(t, func(s *site, take func(*watchlock.Manager) *watchlock.Lease) {
		s.renewed(take(s.manager(watchlock.WithTTL(ttl), watchlock.WithMinHold(never))))
		state := s.inspect(s.key)
		s.assert(state.TTL > never/2 && state.Holders[0].TTL > never/2, "the renewal shortened the hold: %+v", state)
	})
}

func TestRenewalNeverCreatesAKey(t *testing.T) {
	onEachLayout(t, func(s *site, take func(*watchlock.Manager) *watchlock.Lease) {
		m, proxy := s.proxied(watchlock.WithTTL(ttl))
		request := proxy.Hold(faultproxy.Request, extendCall)
		lease := take(m)
		s.await("a renewal is in flight", request.Sprung)
		s.erase(s.key)
		request.Release()
		s.ends(lease, watchlock.ErrLost)
		s.assert(len(s.keys()) == 0, "the renewal made %q", s.keys())
	})
}
