package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

// onThreeAndFiveServers runs test in a bubble with a quorum of each size.
func onThreeAndFiveServers(t *testing.T, test func(*fixture)) {
	inQuorumBubble(t, test)
	runInBubble(t, "quorum-of-five-bubble", func(t testing.TB) deployment {
		var servers []server
		for port := range 5 {
			servers = append(servers, startMiniredisServer(t, 1+port))
		}
		return deploymentOf(servers...)
	}, test)
}

// newManagerNear returns a Manager whose requests reach one server well before the others.
func (f *fixture) newManagerNear(server int) *watchlock.Manager {
	m, proxies := f.newProxiedQuorum()
	f.requireNoError(m.Mutex("to connect").Do(f.ctx, doNothing))
	f.settle()
	for _, proxy := range proxies {
		proxy.Delay(10 * time.Millisecond)
	}
	proxies[server].Delay(time.Millisecond)
	return m
}

// valueOn returns what one server has at the fixture's key, or "".
func (f *fixture) valueOn(server int) string {
	f.settle()
	return f.stores[server].Get(f.ctx, f.key).Val()
}

func TestContendersThatSplitTheServersAlwaysHaveOneWinner(t *testing.T) {
	onThreeAndFiveServers(t, func(f *fixture) {
		var contenders []*watchlock.Manager
		for i := range f.servers {
			contenders = append(contenders, f.newManagerNear(i))
		}
		for tick := range 5 {
			var tries []*call
			for i := range contenders {
				mu := contenders[(i+tick)%len(contenders)].Mutex(f.key)
				tries = append(tries, f.startCall(func() error {
					return mu.TryDo(f.ctx, func(context.Context) error { time.Sleep(5 * time.Second); return nil })
				}))
			}
			winners := 0
			for _, try := range tries {
				if err := try.awaitResult(); err == nil {
					winners++
				} else {
					f.requireErrorIs(err, watchlock.ErrLocked)
					f.require(!errors.Is(err, watchlock.ErrUnavailable), "a contender got %v", err)
				}
			}
			f.require(winners == 1, "tick %d had %d winners", tick, winners)
			f.sleep(time.Second)
		}
	})
}

func TestHolderRegainsItsMissingVotesAndThenSurvivesTheDeathOfOthers(t *testing.T) {
	for name, rivalHadThem := range map[string]bool{"a rival had them": true, "the servers forgot": false} {
		t.Run(name, func(t *testing.T) {
			onThreeAndFiveServers(t, func(f *fixture) {
				const ttl = 6 * time.Second
				spare := len(f.servers) / 2
				if rivalHadThem {
					for _, store := range f.stores[:spare] {
						f.requireNoError(store.Set(f.ctx, f.key, "rival", 100*time.Millisecond).Err())
					}
				}
				m, proxies := f.newProxiedQuorum(watchlock.WithTTL(ttl))
				lease := f.mustLock(m.Mutex(f.key)).Lease()
				if !rivalHadThem {
					for _, store := range f.stores[:spare] {
						f.requireNoError(store.Del(f.ctx, f.key).Err())
					}
				}
				f.sleep(time.Second)
				for i := range f.servers {
					f.require(f.valueOn(i) == lease.Token(), "server %d has %q", i, f.valueOn(i))
				}

				for _, proxy := range proxies[spare+1:] {
					proxy.Refuse(true)
				}
				f.sleep(2 * ttl)
				f.requireAlive(lease)
				f.requireKeyTaken()
			})
		})
	}
}

func TestVoteIsNeverRegainedWhereItWasRevoked(t *testing.T) {
	inQuorumBubble(t, func(f *fixture) {
		lease := f.mustLockAndListen(f.newMutex(watchlock.WithTTL(shortTTL)))
		f.requireNoError(f.closeAtEnd(watchlock.New(f.stores[0])).Revoke(f.ctx, f.key, lease.Token()))
		f.sleep(3 * shortTTL) // the marker is long gone
		f.requireAlive(lease)
		f.require(f.valueOn(0) == "", "the server that revoked has %q", f.valueOn(0))

		f.requireNoError(f.closeAtEnd(watchlock.New(f.stores[1])).Revoke(f.ctx, f.key, lease.Token()))
		f.awaitLeaseEnd(lease, watchlock.ErrLost)
	})
}

func TestVoteThatIsRegainedAfterARivalCameAndWentRevivesNothing(t *testing.T) {
	inQuorumBubble(t, func(f *fixture) {
		m, proxies := f.newProxiedQuorum()
		lease := f.mustLockAndListen(m.Mutex(f.key))
		regain := proxies[0].Hold(faultproxy.Request, acquireSHA)
		f.requireNoError(f.stores[0].Del(f.ctx, f.key).Err())
		f.await("the holder asks for the server again", regain.Sprung)

		f.requireNoError(f.stores[1].Del(f.ctx, f.key).Err())
		f.requireKeyFree(f.key)
		f.settle()
		regain.Release()
		f.require(f.valueOn(0) == lease.Token() && f.valueOn(2) == lease.Token(), "the token is not on a majority again")
		f.awaitLeaseEnd(lease, watchlock.ErrLost)

		f.requireErrorIs(lease.Release(f.ctx), watchlock.ErrLost)
		for i := range f.servers {
			f.require(f.valueOn(i) == "", "server %d still has %q", i, f.valueOn(i))
		}
	})
}

func TestHolderThatLostItsMajorityAsksForNoServerAgain(t *testing.T) {
	onThreeAndFiveServers(t, func(f *fixture) {
		lease := f.mustLockAndListen(f.newMutex())
		majority := f.stores[:len(f.stores)/2+1]
		for _, store := range majority {
			f.requireNoError(store.Del(f.ctx, f.key).Err())
		}
		f.awaitLeaseEnd(lease, watchlock.ErrLost)
		f.sleep(time.Second)
		for i := range majority {
			f.require(f.valueOn(i) == "", "server %d has %q", i, f.valueOn(i))
		}
	})
}

func TestQuorumWaiterWakesAsADeadHoldersKeysExpire(t *testing.T) {
	onThreeAndFiveServers(t, func(f *fixture) {
		const ttl = 20 * time.Second
		dead := f.newManager(watchlock.WithTTL(ttl))
		f.mustLock(dead.Mutex(f.key))
		expiry := time.Now().Add(ttl)
		f.requireNoError(dead.Close())
		f.mustLock(f.newMutex(withoutPolling...))
		f.requireBetween("the waiter's turn", time.Now(), expiry, expiry.Add(10*time.Millisecond))
	})
}

func TestCloseDoesNotWaitForAFrozenMinority(t *testing.T) {
	for _, frozenFor := range []time.Duration{0, 3 * time.Second, 10 * time.Second} {
		t.Run(fmt.Sprint("frozen for ", frozenFor), func(t *testing.T) {
			onThreeAndFiveServers(t, func(f *fixture) {
				m, proxies := f.newProxiedQuorum()
				f.mustLockAndListen(m.Mutex(f.key))
				waiting := f.startLock(m.Mutex(f.key, watchlock.WithPollInterval(5*time.Second)))
				for _, proxy := range proxies[:len(proxies)/2] {
					proxy.Blackhole(true)
				}
				f.sleep(frozenFor)
				f.requireNoError(m.Mutex("another key").Do(f.ctx, doNothing))
				f.requireHolderStatuses(f.key, watchlock.StatusHolding)
				f.requireNoError(errorOf(m.Inspect(f.ctx, f.key)))

				began := time.Now()
				f.requireNoError(m.Close())
				f.require(time.Since(began) < time.Second, "Close took %v", time.Since(began))
				f.requireErrorIs(waiting.promptResult(), watchlock.ErrClosed)
			})
		})
	}
}

func TestInspectGivesTheMajoritysStatusJustAfterRevoke(t *testing.T) {
	onThreeAndFiveServers(t, func(f *fixture) {
		lease := f.mustLock(f.newMutex()).Lease()
		inspector := f.newManagerNear(0)
		operator, proxies := f.newProxiedQuorum()
		proxies[0].Hold(faultproxy.Request, acquireSHA)
		f.requireNoError(operator.Revoke(f.ctx, f.key, lease.Token()))
		f.require(f.valueOn(0) == lease.Token(), "the slow server has %q already", f.valueOn(0))

		state, err := inspector.Inspect(f.ctx, f.key)
		f.requireNoError(err)
		f.require(len(state.Holders) == 1 && state.Holders[0].Status == watchlock.StatusRevoked, "got %+v", state)
	})
}
