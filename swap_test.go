package watchlock_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
	"github.com/watchlock/watchlock/internal/keyname"
	"github.com/watchlock/watchlock/scripts"
)

// Revoke, Detach and Resume swap one value for another. These tests do so under faults.

// resumer is a label, by which a proxy knows the request that takes a ticket's key.
const resumer = "@resumer"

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

// cancelResume cancels a Resume that has taken the key, and waits for its clean-up.
func (s *site) cancelResume(ticket string, opts ...watchlock.Option) {
	m, proxy := s.proxied(append(opts, watchlock.WithLabel(resumer))...)
	trap := proxy.Hold(faultproxy.Reply, resumer)
	ctx, cancel := context.WithCancel(s.ctx)
	resuming := s.start(func() error { return m.Mutex(s.key).Resume(ctx, ticket) })
	s.await("the ticket is in use", trap.Sprung)
	cancel()
	s.is(resuming.result(), context.Canceled)
	trap.Release()
	s.ok(m.Close())
}

func TestTicketStaysGoodAfterACancelledResume(t *testing.T) {
	onEachServer(t, func(s *site) {
		ticket, err := s.locked(s.mutex(watchlock.WithMinHold(never))).Detach(s.ctx)
		s.ok(err)
		s.cancelResume(ticket)

		next := s.mutex()
		s.ok(next.Resume(s.ctx, ticket))
		s.ok(next.Unlock(s.ctx))
		s.busy()
	})
}

func TestFailedResumeLeavesNoMinimumHoldOfItsOwn(t *testing.T) {
	onEachServer(t, func(s *site) {
		ticket, err := s.locked(s.mutex(watchlock.WithTTL(time.Minute))).Detach(s.ctx)
		s.ok(err)
		s.cancelResume(ticket, watchlock.WithMinHold(never))
		left := s.redis.PTTL(s.ctx, s.key).Val()
		s.assert(left > 0 && left < 2*time.Minute, "the key stays for %v", left)
	})
}

func TestTicketThatLostAKeyDoesNotProlongTheOthers(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, keys := s.manager(watchlock.WithTTL(time.Minute)), []string{"a", "b"}
		ticket, err := s.locked(m.MultiMutex(keys)).Detach(s.ctx)
		s.ok(err)
		s.erase("b")
		s.is(m.MultiMutex(keys, watchlock.WithTTL(never)).Resume(s.ctx, ticket), watchlock.ErrNotHeld)
		left := s.redis.PTTL(s.ctx, "a").Val()
		s.assert(left < 2*time.Minute, "the other key stays for %v", left)
	})
}

func TestOneOfTwoResumesThatSplitAQuorumWins(t *testing.T) {
	t.Parallel()
	servers := []deployment{startRedis(t), startRedis(t), startRedis(t)}
	s := newSite(t, quorumOf(servers...))
	s.ok(s.stores[2].Set(s.ctx, s.key, "a loser's vote", 0).Err())
	ticket, err := s.locked(s.mutex()).Detach(s.ctx)
	s.ok(err)

	// Each rival takes one of the two servers that have the marker, and is then refused at the other.
	var near, far [2]*faultproxy.Trap
	var rivals [2]*call
	for i := range rivals {
		nearProxy, farProxy := faultproxy.Start(t, servers[i].addr), faultproxy.Start(t, servers[1-i].addr)
		near[i], far[i] = nearProxy.Hold(faultproxy.Request, resumer), farProxy.Hold(faultproxy.Request, resumer)
		nearProxy.Delay(50 * time.Millisecond) // so that neither gives its server back too soon
		s.deployment = quorumOf(singleServer(nearProxy.Addr()), singleServer(farProxy.Addr()), servers[2])
		mu := s.mutex(watchlock.WithLabel(resumer))
		rivals[i] = s.start(func() error { return mu.Resume(s.ctx, ticket) })
		s.await("a rival is about to take the key", near[i].Sprung)
	}
	for i, trap := range near {
		trap.Release()
		s.eventually("a rival has a server", func() bool { return strings.HasSuffix(s.stores[i].Get(s.ctx, s.key).Val(), resumer) })
	}
	for _, trap := range far {
		trap.Release()
	}
	first, second := rivals[0].result(), rivals[1].result()
	s.assert((first == nil) != (second == nil), "one must win, but they got %v and %v", first, second)
}

func TestResumeThatMayHoldAPartDoesNotCallTheTicketSpent(t *testing.T) {
	t.Parallel()
	servers := []deployment{startRedis(t), startRedis(t), startRedis(t)}
	s := newSite(t, quorumOf(servers...))
	s.ok(s.stores[2].Set(s.ctx, s.key, "a loser's vote", 0).Err())
	ticket, err := s.locked(s.mutex()).Detach(s.ctx)
	s.ok(err)

	first, second := faultproxy.Start(t, servers[0].addr), faultproxy.Start(t, servers[1].addr)
	first.Lose(faultproxy.Reply, resumer)
	take := second.Hold(faultproxy.Request, resumer)
	s.deployment = quorumOf(singleServer(first.Addr()), singleServer(second.Addr()), servers[2])
	mu := s.mutex(watchlock.WithLabel(resumer))
	resuming := s.start(func() error { return mu.Resume(s.ctx, ticket) })
	s.await("the ticket has passed its check", take.Sprung)
	s.ok(s.stores[1].Set(s.ctx, s.key, "a rival's part", 0).Err())
	take.Release()
	s.says(resuming.result(), "try the ticket again")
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
	lost := proxy.Lose(faultproxy.Reply, resumer)
	mu = m.Mutex(s.key, watchlock.WithLabel(resumer))
	s.ok(mu.Resume(s.ctx, ticket))
	s.await("a reply was lost", lost.Sprung)
	s.ok(m.Revoke(s.ctx, s.key, mu.Lease().Token()))
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
}
