package watchlock_test

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
)

// noticeWithin is how soon a watcher or an evicted holder must know.
const noticeWithin = 100 * time.Millisecond

// A follower records all that a watch yields.
type follower struct {
	*call // returns when the watch ends
	stop  context.CancelFunc

	mu   sync.Mutex
	seen []string
}

// summary describes what a watch yielded, as "mutex a:holding" or "error".
func summary(state watchlock.State, err error) string {
	if err != nil {
		return "error"
	}
	var holders []string
	for _, h := range state.Holders {
		holders = append(holders, " "+h.Label+":"+string(h.Status))
	}
	slices.Sort(holders)
	return string(state.Kind) + strings.Join(holders, "")
}

// follow starts a watch, whose result is the last error that it yielded.
func (f *fixture) follow(m *watchlock.Manager, key string) *follower {
	ctx, stop := context.WithCancel(f.ctx)
	w := &follower{stop: stop}
	w.call = f.startCall(func() (last error) {
		for state, err := range m.Watch(ctx, key) {
			w.mu.Lock()
			w.seen = append(w.seen, summary(state, err))
			w.mu.Unlock()
			if err != nil {
				last = err
			}
		}
		return last
	})
	return w
}

func (w *follower) history() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.seen)
}

// awaitWithin waits until want is the latest. Only a bubble checks the limit.
func (w *follower) awaitWithin(limit time.Duration, want string) {
	f, began := w.fixture, time.Now()
	f.Helper()
	defer func() {
		if f.Failed() {
			f.Logf("the watch yielded %q", w.history())
		}
	}()
	f.eventually("the watch yields "+want, func() bool {
		seen := w.history()
		return len(seen) > 0 && seen[len(seen)-1] == want
	})
	f.require(!f.bubble || time.Since(began) <= limit, "%q came after %v, want at most %v", want, time.Since(began), limit)
}

func (w *follower) await(want string) {
	w.fixture.Helper()
	w.awaitWithin(noticeWithin, want)
}

func (w *follower) requireHistory(want ...string) {
	w.fixture.Helper()
	w.fixture.require(slices.Equal(w.history(), want), "the watch yielded %q, want %q", w.history(), want)
}

// crash takes the fixture's key in a process that then stops, and returns when its key expires.
func (f *fixture) crash(ttl time.Duration, take func(*watchlock.Manager) error) time.Time {
	f.Helper()
	m := f.newManager(watchlock.WithTTL(ttl), watchlock.WithLabel("dead"))
	f.requireNoError(take(m))
	f.requireNoError(m.Close())
	return time.Now().Add(ttl)
}

func TestWatchShowsEachChangeOfAMutexWithoutPolling(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager(withoutPolling...)
		w := f.follow(f.newManager(withoutPolling...), f.key)
		w.await("free")

		a := f.mustLock(m.Mutex(f.key, watchlock.WithLabel("a")))
		w.await("mutex a:holding")
		f.requireNoError(a.Unlock(f.ctx))
		w.await("free")

		b := f.mustLock(m.MultiMutex([]string{f.key, "{other}" + f.key}, watchlock.WithLabel("b")))
		w.await("mutex b:holding")
		f.awaitSameValue(f.key)
		f.requireNoError(m.Revoke(f.ctx, f.key, b.Lease().Token()))
		w.await("mutex b:revoked")
		f.requireErrorIs(b.Unlock(f.ctx), watchlock.ErrLost)
		w.await("free")

		c := f.mustLock(m.Mutex(f.key, watchlock.WithLabel("c"), watchlock.WithMinHold(time.Hour)))
		w.await("mutex c:holding")
		ticket, err := c.Detach(f.ctx)
		f.requireNoError(err)
		w.await("mutex c:detached")
		d := m.Mutex(f.key, watchlock.WithLabel("d"))
		f.requireNoError(d.Resume(f.ctx, ticket))
		w.await("mutex d:holding")
		f.requireNoError(d.Unlock(f.ctx))
		w.await("mutex d:cooling")
		f.requireNoError(m.Release(f.ctx, f.key, f.inspect(f.key).Holders[0].Token))
		w.await("free")
	})
}

func TestWatchShowsAHandOffAndNeitherWaitersNorRenewals(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		a := f.mustLock(f.newMutex(watchlock.WithLabel("a"), watchlock.WithTTL(shortTTL)))
		w := f.follow(f.newManager(withoutPolling...), f.key)
		w.await("mutex a:holding")
		next := f.startLock(f.newMutex(watchlock.WithLabel("b"), watchlock.WithFencing()))
		f.awaitWaiters(f.key, 1)
		f.awaitRenewal(a.Lease())
		f.requireNoError(a.Unlock(f.ctx))
		f.requireNoError(next.promptResult())
		w.await("mutex b:holding")
		w.requireHistory("mutex a:holding", "mutex b:holding")
	})
}

func TestWatchShowsSharesComeAndGo(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		m := f.newManager(withoutPolling...)
		w := f.follow(f.newManager(withoutPolling...), f.key)
		for kind, take := range map[string]func(watchlock.Option) (*watchlock.Lease, error){
			"readers":   func(o watchlock.Option) (*watchlock.Lease, error) { return m.RWMutex(f.key, o).RLock(f.ctx) },
			"semaphore": func(o watchlock.Option) (*watchlock.Lease, error) { return m.Semaphore(f.key, 4, o).Acquire(f.ctx, 2) },
		} {
			a := f.mustAcquire(take(watchlock.WithLabel("a")))
			w.await(kind + " a:holding")
			b := f.mustAcquire(take(watchlock.WithLabel("b")))
			w.await(kind + " a:holding b:holding")
			f.requireNoError(m.Revoke(f.ctx, f.key, a.Token()))
			w.await(kind + " a:revoked b:holding")
			f.requireErrorIs(a.Release(f.ctx), watchlock.ErrLost)
			w.await(kind + " b:holding")
			f.requireNoError(b.Release(f.ctx))
			w.await("free")
		}
	})
}

func TestWatchShowsACrashAsTheKeyExpires(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		w := f.follow(f.newManager(withoutPolling...), f.key)
		w.await("free")
		expiry := f.crash(shortTTL, func(m *watchlock.Manager) error { return m.Mutex(f.key).Lock(f.ctx) })
		w.await("mutex dead:holding")
		w.awaitWithin(time.Until(expiry)+noticeWithin, "free")
	})
}

func TestWatchShowsAShareLapseBesideALiveOne(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		m := f.newManager(withoutPolling...)
		f.mustAcquire(m.RWMutex(f.key, watchlock.WithLabel("live")).RLock(f.ctx))
		w := f.follow(m, f.key)
		expiry := f.crash(shortTTL, func(m *watchlock.Manager) error { return errorOf(m.RWMutex(f.key).RLock(f.ctx)) })
		w.await("readers dead:holding live:holding")
		w.awaitWithin(time.Until(expiry)+noticeWithin, "readers live:holding")
	})
}

func TestWatchShowsAForeignClientWithinThePollInterval(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		const poll = 200 * time.Millisecond
		w := f.follow(f.newManager(watchlock.WithPollInterval(poll)), f.key)
		w.await("free")
		for _, store := range f.stores {
			f.requireNoError(store.Set(f.ctx, f.key, "theirs", 0).Err())
		}
		w.awaitWithin(poll, "foreign :holding")
		f.deleteKey(f.key)
		w.awaitWithin(poll, "free")
	})
}

func TestWatchPollsWithoutChannelRights(t *testing.T) {
	onRedis(t, func(f *fixture) {
		m := f.newManagerWithoutChannels("jobs:*", watchlock.WithPollInterval(10*time.Millisecond), watchlock.WithLabel("a"))
		w := f.follow(m, "jobs:daily")
		w.await("free")
		f.mustLock(m.Mutex("jobs:daily"))
		w.await("mutex a:holding")
	})
}

func TestWatchReportsAnOutageOnceAndGoesOn(t *testing.T) {
	for _, silent := range []bool{false, true} {
		test := func(f *fixture) {
			m, proxies := f.newProxiedQuorum()
			outage := func(on bool) {
				for _, proxy := range proxies {
					proxy.Blackhole(on && silent)
					proxy.Refuse(on && !silent)
				}
			}
			w := f.follow(m, f.key)
			w.await("free")
			outage(true)
			w.awaitWithin(6*time.Second, "error")
			a := f.mustLock(f.newMutex(watchlock.WithLabel("a")))
			f.sleep(15 * time.Second)
			outage(false)
			w.awaitWithin(6*time.Second, "mutex a:holding")

			f.sleep(10 * time.Second) // the subscription is back
			f.requireNoError(a.Unlock(f.ctx))
			w.awaitWithin(0, "free")
			w.requireHistory("free", "error", "mutex a:holding", "free")
			w.stop()
			f.requireErrorIs(w.promptResult(), watchlock.ErrUnavailable)
		}
		inBubble(t, test)
		inQuorumBubble(t, test)
	}
}

func TestWatchEndsWithItsContextItsManagerOrAnErrorThatWillNotPass(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, clients := f.newManager(), f.newClients()
		stopped, closed, cutOff := f.follow(m, f.key), f.follow(m, f.key), f.follow(f.newManagerOn(clients), f.key)
		stopped.stop()
		f.requireNoError(stopped.promptResult())
		closed.requireBlocked()
		f.requireErrorContains(f.follow(m, "").promptResult(), "the key is empty")

		f.requireNoError(m.Close())
		f.requireNoError(closed.promptResult())
		f.requireErrorIs(f.follow(m, f.key).promptResult(), watchlock.ErrClosed)

		f.requireNoError(clients[0].Close())
		f.requireErrorContains(cutOff.awaitResult(), "closed")
	})
}

func TestSlowReaderHoldsUpNothingAndSkipsToTheLatest(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		m := f.newManager(withoutPolling...)
		next, stop := iter.Pull2(m.Watch(f.ctx, f.key))
		defer stop()
		state, err, _ := next()
		f.require(summary(state, err) == "free", "got %+v and %v", state, err)

		quick := f.follow(m, f.key)
		for _, label := range []string{"a", "b", "c"} {
			mu := f.mustLock(m.Mutex(f.key, watchlock.WithLabel(label)))
			quick.await("mutex " + label + ":holding")
			if label != "c" {
				f.requireNoError(mu.Unlock(f.ctx))
				quick.await("free")
			}
		}
		state, err, _ = next()
		f.require(summary(state, err) == "mutex c:holding", "got %+v and %v", state, err)
	})
}

func TestNewWatchShowsWhatItsCallerHasJustDone(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m := f.newManager(withoutPolling...)
		f.follow(m, f.key).await("free")
		f.requireNoError(f.redis.Set(f.ctx, f.key, "theirs", 0).Err())
		f.follow(m, f.key).requireHistory("foreign :holding")
	})
}

func TestWatchNeverGoesBack(t *testing.T) {
	onEveryDeployment(t, func(f *fixture) {
		const terms = 50
		m := f.newManager(watchlock.WithPollInterval(5 * time.Millisecond))
		w := f.follow(f.newManager(withoutPolling...), f.key)
		for term := range terms {
			f.requireNoError(m.Mutex(f.key, watchlock.WithLabel(fmt.Sprintf("%02d", term))).Do(f.ctx, (&occupancy{limit: 1}).visit(1)))
		}
		f.mustLock(m.Mutex(f.key, watchlock.WithLabel(strconv.Itoa(terms))))
		w.await("mutex 50:holding")
		leaders := slices.DeleteFunc(w.history(), func(seen string) bool { return seen == "free" })
		f.require(slices.IsSorted(leaders) && len(slices.Compact(slices.Clone(leaders))) == len(leaders), "the watch yielded %q", w.history())
	})
}

func TestAThousandWatchesShareOneSubscription(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		subscriptions := proxy.Counter("subscribe")
		var keys []string
		var followers []*follower
		for i := range 1000 {
			keys = append(keys, fmt.Sprint(f.key, i%500))
			followers = append(followers, f.follow(m, keys[i]))
		}
		f.mustLock(f.newManager().MultiMutex(keys, watchlock.WithLabel("a")))
		for _, w := range followers {
			w.requireHistory("free", "mutex a:holding")
		}
		f.require(subscriptions() == 1 && proxy.PeakConnections() <= 11, "%d subscriptions and %d connections", subscriptions(), proxy.PeakConnections())
	})
}

func TestWatchLeavesNoKeyAndOnlyWatchedKeysArePublished(t *testing.T) {
	onRedis(t, func(f *fixture) {
		published := func() bool { return strings.Contains(f.redis.Info(f.ctx, "commandstats").Val(), "publish") }
		m := f.newManager(watchlock.WithTTL(shortTTL), watchlock.WithPollInterval(50*time.Millisecond))
		w := f.follow(m, f.key)
		w.await("free")
		f.requireKeyFree("unwatched")
		f.requireNoError(f.mustAcquire(m.Semaphore("unwatched", 2).Acquire(f.ctx, 1)).Release(f.ctx))
		f.require(!published(), "a key that nobody watches was published")
		f.requireKeyFree(f.key)
		f.require(published(), "a watched key was not published")

		w.stop()
		f.awaitNoKeys()
		f.requireNoError(f.redis.ConfigResetStat(f.ctx).Err())
		f.requireKeyFree(f.key)
		f.require(!published(), "a key that is no longer watched was published")
	})
}

func TestWatchOnAQuorumIsNotHeldUpByAFrozenServer(t *testing.T) {
	inQuorumBubble(t, func(f *fixture) {
		m, proxies := f.newProxiedQuorum()
		holders, holderProxies := f.newProxiedQuorum(watchlock.WithLabel("a"))
		w := f.follow(m, f.key)
		w.await("free")
		proxies[0].Blackhole(true)
		holderProxies[1].Delay(5 * time.Millisecond) // so that the other two disagree at first
		for range 5 {
			mu := f.mustLock(holders.Mutex(f.key))
			w.await("mutex a:holding")
			f.sleep(1700 * time.Millisecond)
			f.requireNoError(mu.Unlock(f.ctx))
			w.await("free")
			f.sleep(700 * time.Millisecond)
		}
		f.require(len(w.history()) == 11, "the watch yielded %q", w.history())
	})
}

func TestWatchOnAQuorumDoesNotGoBackToALeftoverToken(t *testing.T) {
	for _, frozen := range []bool{false, true} {
		inQuorumBubble(t, func(f *fixture) {
			m, proxies := f.newProxiedQuorum()
			old := f.mustLock(f.newMutex(watchlock.WithLabel("old")))
			token := old.Lease().Token()
			f.requireNoError(old.Unlock(f.ctx))
			f.settle()
			f.requireNoError(f.stores[0].Set(f.ctx, f.key, token, time.Minute).Err()) // as if its release was lost

			w := f.follow(m, f.key)
			w.await("free")
			proxies[2].Delay(20 * time.Millisecond)
			proxies[2].Blackhole(frozen)
			f.sleep(10 * time.Second)
			w.requireHistory("free")
		})
	}
}

func TestSinceIsWhenAHoldThatWaitedBegan(t *testing.T) {
	mutex := func(opts ...watchlock.Option) func(*fixture, *watchlock.Manager) (*watchlock.Lease, error) {
		return func(f *fixture, m *watchlock.Manager) (*watchlock.Lease, error) {
			mu := m.Mutex(f.key, opts...)
			err := mu.Lock(f.ctx)
			return mu.Lease(), err
		}
	}
	for name, take := range map[string]func(*fixture, *watchlock.Manager) (*watchlock.Lease, error){
		"mutex":    mutex(),
		"fenced":   mutex(watchlock.WithFencing()),
		"fixed":    mutex(watchlock.WithoutRenewal(), watchlock.WithTTL(time.Hour)),
		"unqueued": mutex(watchlock.WithoutQueue()),
		"reader":   func(f *fixture, m *watchlock.Manager) (*watchlock.Lease, error) { return m.RWMutex(f.key).RLock(f.ctx) },
		"permits": func(f *fixture, m *watchlock.Manager) (*watchlock.Lease, error) {
			return m.Semaphore(f.key, 3).Acquire(f.ctx, 2)
		},
	} {
		t.Run(name, func(t *testing.T) {
			test := func(f *fixture) {
				first, m := f.mustLock(f.newMutex()), f.newManager(watchlock.WithTTL(shortTTL))
				var lease *watchlock.Lease
				var began time.Time
				waiting := f.startCall(func() (err error) {
					lease, err = take(f, m)
					began = time.Now()
					return err
				})
				if name != "unqueued" {
					f.awaitWaiters(f.key, 1)
				}
				f.sleep(300 * time.Millisecond)
				released := time.Now().Truncate(time.Millisecond)
				f.requireNoError(first.Unlock(f.ctx))
				f.requireNoError(waiting.awaitResult())
				check := func(when string) {
					f.requireBetween("Since "+when, f.inspect(f.key).Holders[0].Since, released, began)
				}
				check("at first")
				if f.bubble {
					f.sleep(10 * shortTTL)
				} else {
					f.sleep(shortTTL + time.Second)
				}
				check("after renewals")
				f.requireNoError(m.Revoke(f.ctx, f.key, lease.Token()))
				check("once revoked")
				f.requireErrorIs(lease.Release(f.ctx), watchlock.ErrLost)
				if f.bubble {
					f.settle()
					f.require(len(f.storedKeys()) == 0 || name == "fenced", "the keys %q are left", f.storedKeys())
				}
			}
			if name == "unqueued" { // a poller's try may begin just before the release in real time
				inBubble(t, test)
				inQuorumBubble(t, test)
			} else {
				onEveryDeploymentButQuorum(t, test)
			}
		})
	}
}

func TestSinceNeedsNoSecondKeyWithoutContention(t *testing.T) {
	inBubble(t, func(f *fixture) {
		began := time.Now()
		f.mustLock(f.newMutex())
		f.sleep(30 * time.Second)
		f.require(slices.Equal(f.storedKeys(), []string{f.key}), "the keys are %q", f.storedKeys())

		f.startLock(f.newMutex())
		f.sleep(10 * time.Second)
		state := f.inspect(f.key)
		f.requireTime("the holder's Since", state.Holders[0].Since, began)
		f.requireTime("the waiter's Since", state.Waiters[0].Since, began.Add(30*time.Second))
	})
}
