package watchlock_test

import (
	"context"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
	"github.com/watchlock/watchlock/internal/keyname"
	"github.com/watchlock/watchlock/scripts"
)

// Revoke, Detach and Resume swap one value for another. These tests do so under faults.

func TestRevokingAgainNeverFreesAForeignLockWithoutExpiry(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, proxy := s.proxied()
		s.ok(s.redis.Set(s.ctx, s.key, "foreign", 0).Err())
		proxy.Lose(faultproxy.Reply, acquireCall)
		for range 2 {
			s.ok(m.Revoke(s.ctx, s.key, "foreign"))
			s.assert(s.redis.PTTL(s.ctx, s.key).Val() == -1, "the key no longer lasts for ever")
		}
	})
}

func TestTicketStaysGoodAfterACancelledResume(t *testing.T) {
	onEachServer(t, func(s *site) {
		ticket, err := s.locked(s.mutex(watchlock.WithMinHold(never))).Detach(s.ctx)
		s.ok(err)
		m, proxy := s.proxied()
		trap := proxy.Hold(faultproxy.Reply, acquireCall)
		ctx, cancel := context.WithCancel(s.ctx)
		resuming := s.start(func() error { return m.Mutex(s.key).Resume(ctx, ticket) })
		s.await("the ticket is in use", trap.Sprung)
		cancel()
		s.is(resuming.result(), context.Canceled)
		trap.Release()
		s.ok(m.Close())

		next := s.mutex()
		s.ok(next.Resume(s.ctx, ticket))
		s.ok(next.Unlock(s.ctx))
		s.busy()
	})
}

func TestRefreshThatLandsAfterDetachIsCleanedUp(t *testing.T) {
	s := onRedis(t)
	holder := s.locked(s.mutex())
	m, proxy := s.proxied(watchlock.WithTTL(never))
	mu := m.Mutex(s.key)
	waiting := s.startLock(mu)
	s.queued(s.key, 1)
	s.eventually("the waiter has subscribed", func() bool { return len(s.redis.PubSubChannels(s.ctx, "*").Val()) == 1 })
	late := proxy.Hold(faultproxy.Request, acquireCall)
	s.await("a refresh is in flight", late.Sprung)
	s.ok(holder.Unlock(s.ctx))
	s.ok(waiting.result())
	ticket, err := mu.Detach(s.ctx)
	s.ok(err)
	late.Release()
	time.Sleep(100 * time.Millisecond) // for the refresh to land
	s.eventually("the old token has left the queue", func() bool { return s.redis.Exists(s.ctx, keyname.Queue(s.key)).Val() == 0 })
	s.ok(s.mutex().Resume(s.ctx, ticket))
}

func TestSwapsOnABareMajorityOutlastASlowServerAndLostReplies(t *testing.T) {
	t.Parallel()
	first, second, third := startRedis(t), startRedis(t), startRedis(t)
	proxy := faultproxy.Start(t, second.addr)
	s := newSite(t, quorumOf(first, singleServer(proxy.Addr()), third))
	s.ok(s.stores[1].ScriptLoad(s.ctx, scripts.Acquire).Err())
	s.ok(s.stores[2].Set(s.ctx, s.key, "a loser's vote", 0).Err())
	m := s.manager()
	mu := s.locked(m.Mutex(s.key))

	proxy.Delay(50 * time.Millisecond)
	ticket, err := mu.Detach(s.ctx)
	s.ok(err)
	lost := proxy.Lose(faultproxy.Reply, acquireCall)
	s.ok(mu.Resume(s.ctx, ticket))
	s.await("a reply was lost", lost.Sprung)
	s.ok(m.Revoke(s.ctx, s.key, mu.Lease().Token()))
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
}
