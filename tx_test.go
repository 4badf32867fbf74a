package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

// inExec is what a proxy finds only in the request that ends with a transaction's EXEC.
const inExec = "incrby"

func (f *fixture) counterKey() string { return watchlock.DataKey(f.key, "counter") }

// addInTx adds n to the fixture's counter under lease.
func (f *fixture) addInTx(ctx context.Context, lease *watchlock.Lease, n int64) error {
	return lease.Tx(ctx, func(p redis.Pipeliner) error {
		p.IncrBy(ctx, f.counterKey(), n)
		return nil
	})
}

func (f *fixture) requireCounter(want int64) {
	f.Helper()
	f.settle()
	got, err := f.redis.IncrBy(f.ctx, f.counterKey(), 0).Result()
	f.require(err == nil && got == want, "the counter is %d (%v), want %d", got, err, want)
}

func (f *fixture) requireNotRun(err, want error) {
	f.Helper()
	f.requireErrorIs(err, want)
	f.require(!errors.Is(err, watchlock.ErrOutcomeUnknown), "the outcome should be known: %v", err)
	f.requireCounter(0)
}

// txKinds take the fixture's key in each of the layouts.
var txKinds = map[string]func(*fixture, *watchlock.Manager) *watchlock.Lease{
	"mutex": func(f *fixture, m *watchlock.Manager) *watchlock.Lease { return f.mustLock(m.Mutex(f.key)).Lease() },
	"reader": func(f *fixture, m *watchlock.Manager) *watchlock.Lease {
		return f.mustAcquire(m.RWMutex(f.key).RLock(f.ctx))
	},
	"permits": func(f *fixture, m *watchlock.Manager) *watchlock.Lease {
		return f.mustAcquire(m.Semaphore(f.key, 3).Acquire(f.ctx, 2))
	},
	"twoKeys": func(f *fixture, m *watchlock.Manager) *watchlock.Lease {
		return f.mustLock(m.MultiMutex([]string{f.key, watchlock.DataKey(f.key, "second")})).Lease()
	},
}

func TestTxRunsItsCommandsAndKeepsTheirReplies(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		m := f.newManager()
		for name, take := range txKinds {
			lease, key := take(f, m), watchlock.DataKey(f.key, name)
			var missing *redis.StringCmd
			var sum *redis.IntCmd
			f.requireNoError(lease.Tx(f.ctx, func(p redis.Pipeliner) error {
				missing, sum = p.Get(f.ctx, key), p.IncrBy(f.ctx, key, math.MaxInt64)
				return nil
			}))
			f.requireErrorIs(missing.Err(), redis.Nil)
			f.require(sum.Val() == math.MaxInt64, "%s: the sum is %v", name, sum)
			f.requireNoError(lease.Release(f.ctx))
		}
	})
}

func TestTxUnderALeaseThatRedisDoesNotKnowRunsNothingAndEndsIt(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		for _, take := range txKinds {
			lease := take(f, f.newManager(withoutPolling...))
			f.deleteKey(f.key)
			f.requireNotRun(f.addInTx(f.ctx, lease, 1), watchlock.ErrLost)
			f.requireErrorIs(context.Cause(lease.Context()), watchlock.ErrLost)
			f.requireErrorIs(lease.Release(f.ctx), watchlock.ErrLost)
		}
	})
}

func TestTxUnderARevokedHoldRunsNothing(t *testing.T) {
	inBubble(t, func(f *fixture) {
		lease := f.mustLockAndListen(f.newMutex(withoutPolling...))
		// Manager.Revoke would also tell the holder.
		f.requireNoError(f.redis.Set(f.ctx, f.key, "watchlock:revoked:"+lease.Token(), time.Hour).Err())
		err := f.addInTx(f.ctx, lease, 1)
		f.requireNotRun(err, watchlock.ErrLost)
		f.requireErrorContains(err, "was revoked")
	})
}

func TestTxUnderAnEndedLeaseSendsNothing(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		watches := proxy.Counter("watch\r\n")
		mu := m.Mutex(f.key, watchlock.WithMaxHold(time.Second))
		f.requireNotRun(f.addInTx(f.ctx, mu.Lease(), 1), watchlock.ErrNotHeld)
		lease := f.mustLock(mu).Lease()
		f.sleep(time.Second)
		f.requireNotRun(f.addInTx(f.ctx, lease, 1), watchlock.ErrLost)
		f.require(watches() == 0, "%d transactions were begun", watches())
	})
}

func TestALateExecRunsNothingOnceTheLockHasMovedOn(t *testing.T) {
	endings := map[string]func(*fixture, *watchlock.Lease){
		"unlock": func(f *fixture, lease *watchlock.Lease) { f.requireNoError(lease.Release(f.ctx)) },
		"release": func(f *fixture, lease *watchlock.Lease) {
			f.requireNoError(f.newManager().Release(f.ctx, f.key, lease.Token()))
		},
		"rival": func(f *fixture, _ *watchlock.Lease) { f.mustLock(f.newMutex()) },
	}
	for _, kind := range []string{"mutex", "reader"} {
		for name, end := range endings {
			t.Run(kind+"-"+name, func(t *testing.T) {
				inBubbleAndOnRedis(t, func(f *fixture) {
					m, proxy := f.newProxiedManager(watchlock.WithTTL(2*shortTTL), watchlock.WithoutRenewal())
					lease, trap := txKinds[kind](f, m), proxy.Hold(faultproxy.Request, inExec)
					tx := f.startCall(func() error { return f.addInTx(f.ctx, lease, 1) })
					f.await("the EXEC is on its way", trap.Sprung)
					end(f, lease)
					trap.Release()
					f.require(tx.awaitResult() != nil, "Tx succeeded")
					f.sleep(100 * time.Millisecond)
					f.requireCounter(0)
				})
			})
		}
	}
}

func TestALateExecCannotUndoTheNextTx(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		lease, trap := f.mustLockAndListen(m.Mutex(f.key)), proxy.Hold(faultproxy.Request, inExec)
		f.requireErrorIs(f.addInTx(f.ctx, lease, 1), watchlock.ErrOutcomeUnknown)
		f.requireNoError(f.addInTx(f.ctx, lease, 10))
		trap.Release()
		f.sleep(100 * time.Millisecond)
		f.requireCounter(10)
	})
}

func TestTxStartsOverAfterARenewalWithoutCallingItsFunctionAgain(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(watchlock.WithTTL(3 * time.Second))
		lease := f.mustLockAndListen(m.Mutex(f.key))
		trap, sent, calls := proxy.Hold(faultproxy.Request, inExec), proxy.Counter(inExec), 0
		var sum *redis.IntCmd
		tx := f.startCall(func() error {
			return lease.Tx(f.ctx, func(p redis.Pipeliner) error {
				calls, sum = calls+1, p.IncrBy(f.ctx, f.counterKey(), 1)
				return nil
			})
		})
		f.await("the EXEC is on its way", trap.Sprung)
		f.awaitRenewal(lease)
		trap.Release()
		f.requireNoError(tx.awaitResult())
		f.require(calls == 1 && sent() >= 2 && sum.Val() == 1, "%d calls, %d transactions, reply %v", calls, sent(), sum)
		f.requireCounter(1)
	})
}

func TestConcurrentTransactionsEachRunOnce(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		rw := f.newManager().RWMutex(f.key)
		f.runEachTenTimes(slices.Repeat([]func() error{func() error {
			return rw.RDo(f.ctx, func(ctx context.Context) error {
				lease, _ := watchlock.FromContext(ctx)
				return f.addInTx(ctx, lease, 1)
			})
		}}, 5)...)
		f.requireCounter(50)
	})
}

func TestTxGivesUpOnALockThatNeverRests(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		lease := f.mustAcquire(m.RWMutex(f.key).RLock(f.ctx))
		proxy.Delay(7 * time.Millisecond)
		tx, others := f.startCall(func() error { return f.addInTx(f.ctx, lease, 1) }), f.newManager().RWMutex(f.key)
		for !tx.returned() {
			f.requireNoError(f.mustAcquire(others.RLock(f.ctx)).Release(f.ctx))
			f.sleep(10 * time.Millisecond)
		}
		f.requireNotRun(tx.err, watchlock.ErrUnavailable)
		f.requireErrorContains(tx.err, "kept changing")
		f.requireAlive(lease)
	})
}

func TestTxHearsTheReplyToAnExecThatLeftJustInTime(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		lease, others := f.mustAcquire(m.RWMutex(f.key).RLock(f.ctx)), f.newManager().RWMutex(f.key)
		const slowly = 1400 * time.Millisecond // within a request's timeout; the fourth EXEC spans the call's
		trap, began := proxy.Hold(faultproxy.Request, inExec), time.Now()
		tx := f.startCall(func() error { return f.addInTx(f.ctx, lease, 1) })
		for range 3 {
			f.await("the EXEC is on its way", trap.Sprung)
			f.requireNoError(f.mustAcquire(others.RLock(f.ctx)).Release(f.ctx)) // which voids it
			f.sleep(slowly)
			voided := trap
			trap = proxy.Hold(faultproxy.Request, inExec)
			voided.Release()
		}
		f.await("the last EXEC is on its way", trap.Sprung)
		f.sleep(slowly)
		f.require(time.Since(began) > 5*time.Second, "only %v have passed", time.Since(began))
		trap.Release()
		f.requireNoError(tx.awaitResult())
		f.requireCounter(1)
	})
}

func TestTxIsNotResentAfterALostReply(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		lease := f.mustLockAndListen(m.Mutex(f.key))
		proxy.Lose(faultproxy.Reply, inExec)
		err := f.addInTx(f.ctx, lease, 1)
		f.requireErrorIs(err, watchlock.ErrOutcomeUnknown)
		f.requireErrorIs(err, watchlock.ErrUnavailable)
		f.requireCounter(1)
	})
}

func TestTxRidesOutBrokenAndSilentConnections(t *testing.T) {
	inBubble(t, func(f *fixture) {
		proxy, options := f.newProxy(0)
		options.MinIdleConns = 8
		lease := f.mustLockAndListen(f.newManagerOn([]redis.UniversalClient{f.newClient(options)}).Mutex(f.key))
		proxy.Silence()
		f.requireNoError(f.addInTx(f.ctx, lease, 1))
		lost := proxy.Lose(faultproxy.Reply, "check")
		f.requireNoError(f.addInTx(f.ctx, lease, 1))
		f.await("a check was lost", lost.Sprung)
		f.requireCounter(2)
	})
}

func TestTxIsBoundedOnASilentServer(t *testing.T) {
	inBubble(t, func(f *fixture) {
		proxy, options := f.newProxy(0)
		options.ReadTimeout, options.WriteTimeout = -1, -1
		lease := f.mustLockAndListen(f.newManagerOn([]redis.UniversalClient{f.newClient(options)}, withoutPolling...).Mutex(f.key))

		trap, began := proxy.Hold(faultproxy.Reply, inExec), time.Now()
		ctx, cancel := context.WithTimeout(f.ctx, time.Second)
		defer cancel()
		var sum *redis.IntCmd
		err := lease.Tx(ctx, func(p redis.Pipeliner) error { sum = p.IncrBy(ctx, f.counterKey(), 0); return nil })
		f.requireErrorIs(err, watchlock.ErrOutcomeUnknown)
		f.requireErrorIs(err, context.DeadlineExceeded)
		f.requireElapsed(began, time.Second)
		trap.Release()
		f.settle()
		f.requireErrorIs(sum.Err(), watchlock.ErrOutcomeUnknown) // the late reply is not written into it

		proxy.Blackhole(true)
		began = time.Now()
		err = f.addInTx(f.ctx, lease, 1)
		f.requireElapsed(began, 5*time.Second)
		f.requireNotRun(err, watchlock.ErrUnavailable)
		f.require(!errors.Is(err, context.DeadlineExceeded), "the caller's context has not ended: %v", err)
		proxy.Blackhole(false)
	})
}

func TestTxRefusesWhatItCannotGuard(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		lease := f.mustLock(f.newMutex()).Lease()
		for want, misuse := range map[string]func(redis.Pipeliner) error{
			"only queue":     func(p redis.Pipeliner) error { _, _ = p.TxPipeline().Exec(f.ctx); return p.Ping(f.ctx).Err() },
			"under its lock": func(p redis.Pipeliner) error { return p.Do(f.ctx, "DISCARD").Err() },
			"cannot send": func(p redis.Pipeliner) error {
				return p.Process(f.ctx, &struct{ *redis.Cmd }{redis.NewCmd(f.ctx, "ping")})
			},
			"can't marshal":    func(p redis.Pipeliner) error { return p.Set(f.ctx, "k", struct{}{}, 0).Err() },
			"command 2 (get):": func(p redis.Pipeliner) error { return p.Do(f.ctx, "get").Err() },
			"changed my mind":  func(redis.Pipeliner) error { return errors.New("changed my mind") },
		} {
			err := lease.Tx(f.ctx, func(p redis.Pipeliner) error {
				p.Incr(f.ctx, f.counterKey())
				return misuse(p)
			})
			f.requireErrorContains(err, want)
			f.require(!errors.Is(err, watchlock.ErrUnavailable), "it will not pass: %v", err)
			f.requireCounter(0)
		}
		f.requireErrorContains(lease.Tx(f.ctx, nil), "is nil")
		f.requireErrorContains(f.addInTx(nil, lease, 1), "is nil") //nolint:staticcheck // the nil context is the input under test
	})
}

func TestTxReportsACommandThatFailedAsItRan(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		err := f.mustLock(f.newMutex()).Lease().Tx(f.ctx, func(p redis.Pipeliner) error {
			p.LPush(f.ctx, f.key, "the lock is no list")
			p.Incr(f.ctx, f.counterKey())
			return nil
		})
		f.requireErrorContains(err, "ran, but its command 1 (lpush) failed: WRONGTYPE")
		f.requireCounter(1)
	})
}

func TestTxLeavesTheExpiryAsItIs(t *testing.T) {
	inBubble(t, func(f *fixture) {
		lease := f.mustLock(f.newMutex(watchlock.WithTTL(10*time.Second), watchlock.WithoutRenewal())).Lease()
		f.sleep(4 * time.Second)
		f.requireNoError(f.addInTx(f.ctx, lease, 1))
		left := f.redis.PTTL(f.ctx, f.key).Val()
		f.require(left == 6*time.Second, "the key has %v left", left)
	})
}

func TestAQuorumRefusesTx(t *testing.T) {
	inQuorumBubble(t, func(f *fixture) {
		f.requireErrorContains(f.addInTx(f.ctx, f.mustLock(f.newMutex()).Lease(), 1), "quorum does not support Tx")
		f.requireCounter(0)
	})
}

func TestDataKeysShareTheLocksSlotAndDiffer(t *testing.T) {
	t.Parallel()
	f, seen := newFixture(t, sharedCluster(t)), map[string]bool{}
	for _, key := range []string{"job", "{a}b", "a{", "a}", "{}", "{}{a}", "}{", "\x00\xff{"} {
		for _, name := range []string{"", "cursor", "queue", "}", "{x}", "%7D"} {
			data := watchlock.DataKey(key, name)
			f.require(strings.HasPrefix(data, key) && !seen[data], "%q is repeated, or does not begin with %q", data, key)
			seen[data] = true
			got, want := f.redis.ClusterKeySlot(f.ctx, data), f.redis.ClusterKeySlot(f.ctx, key)
			f.require(got.Err() == nil && got.Val() == want.Val(), "%v, but %v", got, want)
		}
	}
}

func ExampleDataKey() {
	fmt.Println(watchlock.DataKey("import", "cursor"))
	fmt.Println(watchlock.DataKey("{user:7}:import", "cursor"))
	// Output:
	// import:watchlock:{import}:data:cursor
	// {user:7}:import:watchlock:data:cursor
}
