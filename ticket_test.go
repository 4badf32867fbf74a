package watchlock_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

// resumerLabel is a label, by which a proxy knows the request that takes a ticket's key.
const resumerLabel = "@resumer"

func TestTicketWorksOnce(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		keys := []string{f.key, f.key + ":second"}
		first := f.mustLock(f.newManager().MultiMutex(keys))
		lease := first.Lease()
		f.awaitSameValue(f.key)
		ticket, err := first.Detach(f.ctx)
		f.requireNoError(err)
		f.awaitLeaseEnd(lease, watchlock.ErrNotHeld)
		f.requireErrorIs(first.Unlock(f.ctx), watchlock.ErrNotHeld)
		f.requireErrorIs(f.newManager().Release(f.ctx, f.key, lease.Token()), watchlock.ErrNotHeld)
		f.awaitSameValue(f.key)
		f.require(f.inspect(f.key).Holders[0].Status == watchlock.StatusDetached, "the key is not detached")
		f.requireErrorContains(f.newMutex().Resume(f.ctx, ticket), "other keys")

		second := f.newManager(watchlock.WithTTL(shortTTL)).MultiMutex(keys)
		f.requireNoError(second.Resume(f.ctx, ticket))
		f.requireErrorIs(first.Resume(f.ctx, ticket), watchlock.ErrNotHeld)
		f.awaitRenewal(second.Lease())
		f.requireKeyTaken()
		f.requireNoError(second.Unlock(f.ctx))
		f.requireErrorIs(second.Resume(f.ctx, ticket), watchlock.ErrNotHeld)
		f.mustLock(first)
	})
}

func TestTicketCarriesTheMinimumHold(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		var ticket string
		first, second := f.newMutex(watchlock.WithMinHold(time.Hour)), f.newMutex()
		f.requireNoError(first.Do(f.ctx, func(ctx context.Context) (err error) {
			ticket, err = first.Detach(ctx)
			return err
		}))
		f.requireNoError(second.Resume(f.ctx, ticket))
		f.requireNoError(second.Unlock(f.ctx))
		f.requireKeyTaken()
	})
}

func TestLiveTokenCannotBeResumed(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		const token = "live"
		tokens := 0
		m := f.newManager(watchlock.WithTokenFunc(func() string { tokens++; return token + strings.Repeat("!", tokens-1) }))
		mu := f.mustLock(m.Mutex(f.key))
		f.requireErrorIs(f.newMutex().Resume(f.ctx, token), watchlock.ErrNotHeld)

		// Nor through a well-formed ticket, once the token is live again.
		ticket, err := mu.Detach(f.ctx)
		f.requireNoError(err)
		f.requireNoError(m.Close()) // so that no request is still on its way to a quorum's minority
		for _, store := range f.stores {
			f.requireNoError(store.Set(f.ctx, f.key, token, time.Hour).Err())
		}
		f.requireErrorIs(f.newMutex().Resume(f.ctx, ticket), watchlock.ErrNotHeld)
		f.require(f.redis.Get(f.ctx, f.key).Val() == token, "the live token was replaced")
	})
}

func TestDetachAndResumeSurviveLostReplies(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		mu := f.mustLock(m.Mutex(f.key))
		proxy.Lose(faultproxy.Reply, acquireSHA)
		ticket, err := mu.Detach(f.ctx)
		f.requireNoError(err)
		lost := proxy.Lose(faultproxy.Reply, resumerLabel)
		mu = m.Mutex(f.key, watchlock.WithLabel(resumerLabel))
		f.requireNoError(mu.Resume(f.ctx, ticket))
		f.await("a reply was lost", lost.Sprung)
		f.requireNoError(mu.Unlock(f.ctx))
	})
}

// cancelResume cancels a Resume that has taken the key, and waits for its clean-up.
func (f *fixture) cancelResume(ticket string, opts ...watchlock.Option) {
	m, proxy := f.newProxiedManager(append(opts, watchlock.WithLabel(resumerLabel))...)
	trap := proxy.Hold(faultproxy.Reply, resumerLabel)
	ctx, cancel := context.WithCancel(f.ctx)
	resuming := f.startCall(func() error { return m.Mutex(f.key).Resume(ctx, ticket) })
	f.await("the ticket is in use", trap.Sprung)
	cancel()
	f.requireErrorIs(resuming.promptResult(), context.Canceled)
	trap.Release()
	f.requireNoError(m.Close())
}

func TestTicketStaysGoodAfterACancelledResume(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		ticket, err := f.mustLock(f.newMutex(watchlock.WithMinHold(time.Hour))).Detach(f.ctx)
		f.requireNoError(err)
		f.cancelResume(ticket)

		next := f.newMutex()
		f.requireNoError(next.Resume(f.ctx, ticket))
		f.requireNoError(next.Unlock(f.ctx))
		f.requireKeyTaken()
	})
}

func TestFailedResumeLeavesNoMinimumHoldOfItsOwn(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		ticket, err := f.mustLock(f.newMutex(watchlock.WithTTL(time.Minute))).Detach(f.ctx)
		f.requireNoError(err)
		f.cancelResume(ticket, watchlock.WithMinHold(time.Hour))
		left := f.redis.PTTL(f.ctx, f.key).Val()
		f.require(left > 0 && left < 2*time.Minute, "the key stays for %v", left)
	})
}

func TestTicketThatLostAKeyDoesNotProlongTheOthers(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, keys := f.newManager(watchlock.WithTTL(time.Minute)), []string{"a", "b"}
		ticket, err := f.mustLock(m.MultiMutex(keys)).Detach(f.ctx)
		f.requireNoError(err)
		f.deleteKey("b")
		f.requireErrorIs(m.MultiMutex(keys, watchlock.WithTTL(time.Hour)).Resume(f.ctx, ticket), watchlock.ErrNotHeld)
		left := f.redis.PTTL(f.ctx, "a").Val()
		f.require(left < 2*time.Minute, "the other key stays for %v", left)
	})
}

func TestOneOfTwoResumesThatSplitAQuorumWins(t *testing.T) {
	inQuorumBubble(t, func(f *fixture) {
		f.requireNoError(f.stores[2].Set(f.ctx, f.key, "a loser's vote", 0).Err())
		ticket, err := f.mustLock(f.newMutex()).Detach(f.ctx)
		f.requireNoError(err)

		// Each rival takes one of the two servers that have the marker, and is then refused at the other.
		var near, far [2]*faultproxy.Trap
		var slow [2]*faultproxy.Proxy
		var rivals [2]*call
		for i := range rivals {
			m, proxies := f.newProxiedQuorum(watchlock.WithLabel(resumerLabel))
			near[i], far[i] = proxies[i].Hold(faultproxy.Request, resumerLabel), proxies[1-i].Hold(faultproxy.Request, resumerLabel)
			slow[i] = proxies[i]
			rivals[i] = f.startCall(func() error { return m.Mutex(f.key).Resume(f.ctx, ticket) })
			f.await("a rival is about to take the key", near[i].Sprung)
		}
		for i, trap := range near {
			// Neither gives its server back too soon, and two that try again in step split the servers again.
			slow[i].Delay(200 * time.Millisecond)
			trap.Release()
			f.eventually("a rival has a server", func() bool { return strings.HasSuffix(f.stores[i].Get(f.ctx, f.key).Val(), resumerLabel) })
		}
		for _, trap := range far {
			trap.Release()
		}
		first, second := rivals[0].awaitResult(), rivals[1].awaitResult()
		f.require((first == nil) != (second == nil), "one must win, but they got %v and %v", first, second)
	})
}

func TestTicketOutlastsThePauseOfTwoResumesThatSplitAQuorum(t *testing.T) {
	const ttl, stall = 20 * time.Second, time.Second
	inQuorumBubble(t, func(f *fixture) {
		keys := []string{"a", "b"}
		f.requireNoError(f.stores[2].Set(f.ctx, "a", "a loser's vote", 0).Err())
		ticket, err := f.mustLock(f.newManager(watchlock.WithTTL(ttl)).MultiMutex(keys)).Detach(f.ctx)
		f.requireNoError(err)
		f.sleep(ttl - stall - 50*time.Millisecond)

		// The rivals split "a", and a stalled server makes their pause long. They never reach "b".
		var takes [2][]*faultproxy.Trap
		var rivals [2]*call
		for i := range rivals {
			m, proxies := f.newProxiedQuorum(watchlock.WithLabel(resumerLabel), watchlock.WithTTL(ttl))
			for _, proxy := range proxies {
				takes[i] = append(takes[i], proxy.Hold(faultproxy.Request, resumerLabel))
			}
			rivals[i] = f.startCall(func() error { return m.MultiMutex(keys).Resume(f.ctx, ticket) })
			f.await("a rival is about to take the key", takes[i][i].Sprung)
		}
		for _, take := range []*faultproxy.Trap{takes[0][0], takes[1][1], takes[0][1], takes[1][0]} {
			take.Release()
			f.settle()
		}
		f.sleep(stall)
		takes[0][2].Release()
		takes[1][2].Release()
		first, second := rivals[0].awaitResult(), rivals[1].awaitResult()
		f.require((first == nil) != (second == nil), "one must win, but they got %v and %v", first, second)
	})
}

func TestResumeThatLostOutrightDoesNotPause(t *testing.T) {
	inBubble(t, func(f *fixture) {
		ticket, err := f.mustLock(f.newMutex()).Detach(f.ctx)
		f.requireNoError(err)
		m, proxy := f.newProxiedManager(watchlock.WithLabel(resumerLabel))
		take := proxy.Hold(faultproxy.Request, resumerLabel)
		loser := f.startCall(func() error { return m.Mutex(f.key).Resume(f.ctx, ticket) })
		f.await("the ticket has passed its check", take.Sprung)
		f.requireNoError(f.newMutex().Resume(f.ctx, ticket))

		refusedAt := time.Now()
		take.Release()
		f.requireErrorIs(loser.awaitResult(), watchlock.ErrNotHeld)
		f.require(time.Since(refusedAt) == 0, "it paused for %v", time.Since(refusedAt))
	})
}

func TestResumeThatMayHoldAPartDoesNotCallTheTicketSpent(t *testing.T) {
	inQuorumBubbleAndOnRedis(t, func(f *fixture) {
		f.requireNoError(f.stores[2].Set(f.ctx, f.key, "a loser's vote", 0).Err())
		ticket, err := f.mustLock(f.newMutex()).Detach(f.ctx)
		f.requireNoError(err)

		m, proxies := f.newProxiedQuorum(watchlock.WithLabel(resumerLabel))
		lost := proxies[0].Lose(faultproxy.Reply, resumerLabel)
		take := proxies[1].Hold(faultproxy.Request, resumerLabel)
		resuming := f.startCall(func() error { return m.Mutex(f.key).Resume(f.ctx, ticket) })
		f.await("the ticket has passed its check", take.Sprung)
		f.await("a reply was lost", lost.Sprung)
		f.requireNoError(f.stores[1].Set(f.ctx, f.key, "a rival's part", 0).Err())
		take.Release()
		f.requireErrorContains(resuming.awaitResult(), "try the ticket again")
	})
}

func TestRefreshThatLandsAfterDetachIsCleanedUp(t *testing.T) {
	inBubble(t, func(f *fixture) {
		holder := f.mustLock(f.newMutex())
		m, proxy := f.newProxiedManager(watchlock.WithTTL(time.Hour))
		mu := m.Mutex(f.key)
		waiting := f.startLock(mu)
		f.awaitWaiters(f.key, 1)
		f.promptly("the waiter has subscribed", func() bool { return len(f.redis.PubSubChannels(f.ctx, "*").Val()) > 0 })
		late := proxy.Hold(faultproxy.Request, acquireSHA)
		f.await("a refresh is in flight", late.Sprung)
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireNoError(waiting.awaitResult())
		ticket, err := mu.Detach(f.ctx)
		f.requireNoError(err)
		late.Release()
		f.settle() // so the refresh has landed
		f.eventually("the old token has left the queue", func() bool { return len(f.inspect(f.key).Waiters) == 0 })
		f.requireNoError(f.newMutex().Resume(f.ctx, ticket))
	})
}

func TestSwapsOnABareMajorityOutlastASlowServerAndLostReplies(t *testing.T) {
	inQuorumBubbleAndOnRedis(t, func(f *fixture) {
		f.requireNoError(f.stores[2].Set(f.ctx, f.key, "a loser's vote", 0).Err())
		m, proxies := f.newProxiedQuorum()
		mu := f.mustLock(m.Mutex(f.key))

		proxies[1].Delay(50 * time.Millisecond)
		ticket, err := mu.Detach(f.ctx)
		f.requireNoError(err)
		lost := proxies[1].Lose(faultproxy.Reply, resumerLabel)
		mu = m.Mutex(f.key, watchlock.WithLabel(resumerLabel))
		f.requireNoError(mu.Resume(f.ctx, ticket))
		f.await("a reply was lost", lost.Sprung)
		f.requireNoError(m.Revoke(f.ctx, f.key, mu.Lease().Token()))
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
	})
}
