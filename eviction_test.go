package watchlock_test

import (
	"context"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

type evictFunc = func(m *watchlock.Manager, ctx context.Context, key, token string) error

// forEachEviction runs test for Revoke and for Release, in the given places.
func forEachEviction(t *testing.T, where func(*testing.T, func(*fixture)), test func(*fixture, evictFunc)) {
	for name, evict := range map[string]evictFunc{"Revoke": (*watchlock.Manager).Revoke, "Release": (*watchlock.Manager).Release} {
		t.Run(name, func(t *testing.T) { where(t, func(f *fixture) { test(f, evict) }) })
	}
}

// awaitPromptLoss is for leases whose TTL is too long for a renewal to find the loss.
func (f *fixture) awaitPromptLoss(lease *watchlock.Lease) {
	f.Helper()
	began := time.Now()
	f.awaitLeaseEnd(lease, watchlock.ErrLost)
	f.require(!f.bubble || time.Since(began) <= noticeWithin, "the holder was told after %v", time.Since(began))
}

func TestEvictionReachesALiveHolderAndSparesTheRest(t *testing.T) {
	forEachEviction(t, onEveryDeployment, func(f *fixture, evict evictFunc) {
		m, operator := f.newManager(withoutPolling...), f.newManager()
		bystander := f.mustLockAndListen(m.Mutex(f.key))
		a, b, c := f.threeKeys()
		for key, mu := range map[string]*watchlock.Mutex{
			a: m.Mutex(a),
			b: m.Mutex(b, watchlock.WithoutRenewal()),
			c: m.MultiMutex([]string{"{0}" + f.key, c}),
		} {
			lease := f.mustLock(mu).Lease()
			f.awaitSameValue(key)
			f.requireNoError(evict(operator, f.ctx, key, lease.Token()))
			f.awaitPromptLoss(lease)
		}
		f.requireAlive(bystander)
	})
}

func TestEvictionReachesOneShare(t *testing.T) {
	forEachEviction(t, onEveryDeploymentButQuorum, func(f *fixture, evict evictFunc) {
		m := f.newManager(withoutPolling...)
		a, b, _ := f.threeKeys()
		for key, take := range map[string]func() (*watchlock.Lease, error){
			a: func() (*watchlock.Lease, error) { return m.RWMutex(a).RLock(f.ctx) },
			b: func() (*watchlock.Lease, error) {
				return m.Semaphore(b, 4, watchlock.WithoutRenewal()).Acquire(f.ctx, 2)
			},
		} {
			evicted, bystander := f.mustAcquire(take()), f.mustAcquire(take())
			f.sleep(100 * time.Millisecond)
			f.requireNoError(evict(m, f.ctx, key, evicted.Token()))
			f.awaitPromptLoss(evicted)
			f.requireNoError(bystander.Release(f.ctx))
		}
	})
}

func TestEvictionReachesAHolderThatIsNotListeningYet(t *testing.T) {
	forEachEviction(t, onEveryDeployment, func(f *fixture, evict evictFunc) {
		m := f.newManager(withoutPolling...)
		a, b, _ := f.threeKeys()
		for _, mu := range []*watchlock.Mutex{m.Mutex(a), m.Mutex(b, watchlock.WithoutRenewal())} {
			lease := f.mustLock(mu).Lease()
			f.awaitSameValue(lease.Key())
			f.requireNoError(evict(m, f.ctx, lease.Key(), lease.Token()))
			f.awaitPromptLoss(lease)
			if f.bubble {
				f.sleep(10 * time.Second) // it stops listening
			}
		}
	})
}

func TestEvictionDuringABrokenSubscriptionIsMadeUpFor(t *testing.T) {
	forEachEviction(t, inBubble, func(f *fixture, evict evictFunc) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		lease := f.mustLockAndListen(m.Mutex(f.key))
		lost := proxy.Lose(faultproxy.Message, "evicted")
		f.requireNoError(evict(f.newManager(), f.ctx, f.key, lease.Token()))
		f.await("the message is lost", lost.Sprung)
		f.awaitPromptLoss(lease)
	})
}

func TestEvictionThatOvertakesTheAcquiresReplyIsNotMissed(t *testing.T) {
	forEachEviction(t, inBubble, func(f *fixture, evict evictFunc) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		f.mustLockAndListen(m.Mutex("another"))
		mu, reply := m.Mutex(f.key), proxy.Hold(faultproxy.Reply, acquireSHA)
		locking := f.startLock(mu)
		f.requireNoError(evict(f.newManager(), f.ctx, f.key, f.inspect(f.key).Holders[0].Token))
		f.settle()
		reply.Release()
		f.requireNoError(locking.awaitResult())
		f.sleep(noticeWithin)
		f.require(mu.Lease().Context().Err() != nil || f.redis.Get(f.ctx, f.key).Val() == mu.Lease().Token(), "the evicted lease lives on")
	})
}

func TestEvictionFromOneKeyWhileWaitingForAnotherIsNotMissed(t *testing.T) {
	forEachEviction(t, inBubble, func(f *fixture, evict evictFunc) {
		a, b, _ := f.threeKeys()
		m := f.newManager(withoutPolling...)
		rival, both := f.mustLock(m.Mutex(b)), f.newManager(withoutPolling...).MultiMutex([]string{a, b})
		f.startLock(both)
		f.requireNoError(evict(m, f.ctx, a, f.inspect(a).Holders[0].Token))
		f.settle()
		f.requireNoError(rival.Unlock(f.ctx))
		f.sleep(noticeWithin)
		f.require(both.Lease().Context().Err() != nil || f.redis.Get(f.ctx, a).Val() == both.Lease().Token(), "the evicted lease lives on")
	})
}

func TestHintForAFixedLeaseDoesNotProlongIt(t *testing.T) {
	inBubble(t, func(f *fixture) {
		began := time.Now()
		lease := f.mustLockAndListen(f.newMutex(watchlock.WithoutRenewal(), watchlock.WithTTL(time.Minute)))
		f.requireAlive(lease)
		f.requireTime("the key's expiry", time.Now().Add(f.inspect(f.key).TTL), began.Add(time.Minute))
	})
}

func TestEvictionOnAQuorumWhoseServersAreAtDifferentDistances(t *testing.T) {
	for name, opts := range map[string][]watchlock.Option{"renewed": nil, "fixed": {watchlock.WithoutRenewal()}, "bare-majority": nil} {
		t.Run(name, func(t *testing.T) {
			forEachEviction(t, inQuorumBubble, func(f *fixture, evict evictFunc) {
				m := f.newManager(withoutPolling...)
				operator, proxies := f.newProxiedQuorum()
				proxies[1].Delay(10 * time.Millisecond)
				proxies[2].Delay(30 * time.Millisecond)
				if name == "bare-majority" {
					f.requireNoError(f.stores[2].Set(f.ctx, f.key, "leftover", time.Hour).Err())
				}
				mu := m.Mutex(f.key, opts...)
				working := f.startCall(func() error {
					return mu.Do(f.ctx, func(ctx context.Context) error {
						<-ctx.Done()
						return nil
					})
				})
				f.sleep(time.Second)
				lease := mu.Lease()
				f.requireNoError(evict(operator, f.ctx, f.key, lease.Token()))
				f.awaitPromptLoss(lease)
				f.requireErrorIs(working.awaitResult(), watchlock.ErrLost)
				f.sleep(time.Second)
				for i, store := range f.stores {
					f.require(!strings.Contains(store.Get(f.ctx, f.key).Val(), lease.Token()), "server %d still has the token", i)
				}
			})
		})
	}
}

// newManagerAs returns a Manager whose user has only the given ACL rules, on every server.
func (f *fixture) newManagerAs(rules string, opts ...watchlock.Option) *watchlock.Manager {
	f.Helper()
	args := []any{"acl", "setuser", "worker"}
	for rule := range strings.FieldsSeq(rules) {
		args = append(args, rule)
	}
	var clients []redis.UniversalClient
	for i, store := range f.stores {
		f.requireNoError(store.Do(f.ctx, args...).Err())
		clients = append(clients, f.newClient(&redis.Options{Addr: f.servers[i].addr, Username: "worker", Password: "secret"}))
	}
	return f.newManagerOn(clients, opts...)
}

func TestTheDocumentedACLIsEnoughToWatchAndEvict(t *testing.T) {
	forEachEviction(t, onRedis, func(f *fixture, evict evictFunc) {
		const key = "locks:job"
		page, err := os.ReadFile("docs/deployment.md")
		f.requireNoError(err)
		rules := string(regexp.MustCompile(`(?m)^ACL SETUSER worker (.*)$`).FindSubmatch(page)[1])
		m := f.newManagerAs(rules, append(withoutPolling, watchlock.WithLabel("a"))...)
		mu := m.Mutex(key)
		lease := f.mustLockAndListen(mu)
		f.requireNoError(evict(m, f.ctx, key, lease.Token()))
		f.awaitPromptLoss(lease)
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)

		w := f.follow(f.newManagerAs("+strlen", withoutPolling...), key) // as Inspect needs
		w.await("free")
		f.mustLock(mu)
		w.await("mutex a:holding")
	})
}

func TestWithoutChannelRightsAnEvictedHolderLearnsAtItsRenewal(t *testing.T) {
	forEachEviction(t, onRedis, func(f *fixture, evict evictFunc) {
		m := f.newManagerWithoutChannels("jobs:*", watchlock.WithTTL(shortTTL))
		lease := f.mustLock(m.Mutex("jobs:daily")).Lease()
		f.requireNoError(evict(m, f.ctx, "jobs:daily", lease.Token()))
		f.awaitLeaseEnd(lease, watchlock.ErrLost)
		f.requireErrorContains(context.Cause(lease.Context()), "deleted, revoked or taken over")
	})
}

func TestQuorumUserWhoMayTouchOnlyTheKeyCanLockAndEvict(t *testing.T) {
	onRedisQuorum := func(t *testing.T, test func(*fixture)) { runInRealTime(t, "quorum", startRedisQuorum, test) }
	forEachEviction(t, onRedisQuorum, func(f *fixture, evict evictFunc) {
		m := f.newManagerAs("on >secret ~job resetchannels &watchlock:* +@all", withoutPolling...)
		mu := f.mustLock(m.Mutex("job"))
		f.requireNoError(mu.Unlock(f.ctx))
		lease := f.mustLockAndListen(mu)
		f.awaitSameValue("job")
		f.requireNoError(errorOf(m.Inspect(f.ctx, "job")))
		f.requireNoError(evict(m, f.ctx, "job", lease.Token()))
		f.awaitPromptLoss(lease)
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)
		f.requireKeyFree("job")
	})
}
