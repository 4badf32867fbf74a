package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/keyname"
	"github.com/watchlock/watchlock/scripts"
)

// aloneOnRedis is onRedis for a test that would take the processor from the leases of parallel ones.
func aloneOnRedis(t *testing.T, test func(*fixture)) {
	t.Run("redis", func(t *testing.T) { test(newFixture(t, startRedis(t))) })
}

func underRaceDetector() bool {
	build, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// scriptCalls returns how many scripts a real server has run by their digest.
func (f *fixture) scriptCalls() int {
	f.Helper()
	_, stats, _ := strings.Cut(f.redis.Info(f.ctx, "commandstats").Val(), "cmdstat_evalsha:calls=")
	digits, _, _ := strings.Cut(stats, ",")
	calls, err := strconv.Atoi(digits)
	f.requireNoError(err)
	return calls
}

func TestCrowdOnOneKeyIsServedWhileAnotherKeyKeepsWorking(t *testing.T) {
	aloneOnRedis(t, func(f *fixture) {
		crowd := 20_000
		if underRaceDetector() {
			crowd = 2_000
		}
		ctx, cancel := context.WithTimeout(f.Context(), 4*time.Minute)
		defer cancel()
		f.ctx = ctx
		m := f.newManager()
		holder, bystander := f.mustLock(f.newMutex()), f.mustLock(m.Mutex("held throughout")).Lease()

		var served atomic.Int64
		var waiters errgroup.Group
		for range crowd {
			waiters.Go(func() error {
				mu := m.Mutex(f.key, watchlock.WithTTL(time.Second))
				if err := mu.Lock(ctx); err != nil {
					return err
				}
				served.Add(1)
				_ = mu.Unlock(ctx) // a busy machine can stall for longer than so short a lease
				return nil
			})
		}
		// The queue has two members for each waiter.
		f.eventually("the crowd is queued", func() bool { return f.redis.ZCard(ctx, keyname.Queue(f.key)).Val() >= int64(2*crowd) })
		f.requireNoError(holder.Unlock(ctx))

		turns := 0
		for all := f.startCall(waiters.Wait); !all.returned(); turns++ {
			// Pacing by the crowd, and not by the clock, keeps the count the same on any machine.
			for next := served.Load() + 20; served.Load() < next && !all.returned(); {
				time.Sleep(time.Millisecond)
			}
			f.requireNoError(m.Mutex("another key").Do(ctx, doNothing))
		}
		f.requireNoError(waiters.Wait())
		f.requireAlive(bystander)
		f.Logf("%d waiters took %d script calls; the other key had %d turns", crowd, f.scriptCalls(), turns)
		f.require(turns >= crowd/500, "the other key had %d turns while %d waiters had theirs", turns, crowd)
		f.require(f.scriptCalls() <= 20*crowd, "%d waiters took %d script calls", crowd, f.scriptCalls())
	})
}

// Most of a crowd go straight to the queue, without the first request that others make.
func TestRepeatedTokenIsRefusedInACrowd(t *testing.T) {
	inBubble(t, func(f *fixture) {
		same := watchlock.WithTokenFunc(func() string { return "same" })
		holder := f.mustLock(f.newMutex(same))
		m, proxy := f.newProxiedManager(same)
		proxy.Delay(10 * time.Millisecond) // so that they all ask at once

		var waiters errgroup.Group
		for range 400 {
			waiters.Go(func() error {
				if err := m.Mutex(f.key).Lock(f.ctx); !strings.Contains(fmt.Sprint(err), "must never repeat") {
					return fmt.Errorf("Lock with the holder's token returned %v", err) //nolint:errorlint // it may be nil
				}
				return nil
			})
		}
		f.requireNoError(waiters.Wait())
		f.requireNoError(m.Close()) // so any rollback has finished
		f.requireNoError(holder.Unlock(f.ctx))
	})
}

const deadShares = 50_000

// addDeadShares adds n lapsed holders, of one permit each, to the shared lock at the fixture's key.
func (f *fixture) addDeadShares(n int) {
	f.Helper()
	dead := make([]redis.Z, n)
	for i := range dead {
		dead[i] = redis.Z{Member: fmt.Sprint("dead ", i), Score: float64(1 + i)}
	}
	_, err := f.redis.TxPipelined(f.ctx, func(pipe redis.Pipeliner) error {
		pipe.ZAdd(f.ctx, f.key, dead...)
		return pipe.ZIncrBy(f.ctx, f.key, -float64(n), "watchlock:used").Err()
	})
	f.requireNoError(err)
}

func TestOneScriptCallPurgesABoundedNumberOfDeadReaders(t *testing.T) {
	aloneOnRedis(t, func(f *fixture) {
		f.mustAcquire(asReader(f.ctx, f.newManager(withoutPolling...), f.key))
		f.addDeadShares(deadShares)
		for _, c := range []struct {
			script string
			args   []any
		}{
			{scripts.Acquire, []any{"writer", 60000}},
			{scripts.Acquire, []any{"reader", 60000, "size", 0}},
			{scripts.Release, []any{"reader"}},
		} {
			before := f.redis.ZCard(f.ctx, f.key).Val()
			f.requireNoError(f.redis.Eval(f.ctx, c.script, []string{f.key, keyname.Queue(f.key)}, c.args...).Err())
			purged := before - f.redis.ZCard(f.ctx, f.key).Val()
			f.require(purged > 1 && purged <= 1000, "the call with %v purged %d", c.args, purged)
		}
	})
}

func TestTryLockTellsTheTruthAmongDeadReaders(t *testing.T) {
	aloneOnRedis(t, func(f *fixture) {
		rw := f.newManager(withoutPolling...).RWMutex(f.key)
		live := f.mustAcquire(rw.RLock(f.ctx))
		f.addDeadShares(deadShares)
		f.requireHolderStatuses(f.key, watchlock.StatusHolding)
		f.requireNoError(f.mustAcquire(rw.TryRLock(f.ctx)).Release(f.ctx))
		before := f.scriptCalls()
		f.requireErrorIs(rw.TryLock(f.ctx), watchlock.ErrLocked)
		f.require(f.scriptCalls() == before+1, "%d calls, though no purge gets past a live reader", f.scriptCalls()-before)

		f.requireNoError(live.Release(f.ctx))
		f.requireNoError(rw.TryLock(f.ctx))
	})
}

func TestTryAcquireGetsPermitsThatTakeSeveralCallsToPurge(t *testing.T) {
	aloneOnRedis(t, func(f *fixture) {
		const size = 2000 // few enough to purge in a try's one second, on a busy machine too
		sem := f.newManager(withoutPolling...).Semaphore(f.key, size)
		f.mustAcquire(sem.Acquire(f.ctx, 1))
		f.addDeadShares(size - 1)
		f.requireNoError(f.mustAcquire(sem.TryAcquire(f.ctx, 1100)).Release(f.ctx))
		f.requireRefused(sem.TryAcquire(f.ctx, size))
	})
}

func TestInspectPagesThroughThousandsOfHoldersAndWaiters(t *testing.T) {
	aloneOnRedis(t, func(f *fixture) {
		const holders, waiters, weight, hour = 2100, 1200, 2, 3600000
		f.requireNoError(f.redis.ScriptLoad(f.ctx, scripts.Acquire).Err())
		var tokens []string
		pipe := f.redis.Pipeline()
		for i := range holders + waiters {
			tokens = append(tokens, fmt.Sprintf("%04d", i))
			pipe.EvalSha(f.ctx, acquireSHA, []string{f.key, keyname.Queue(f.key)}, tokens[i], hour, "size", weight*holders, "weight", weight, "wait", hour)
		}
		f.requireNoError(errorOf(pipe.Exec(f.ctx)))

		state := f.inspect(f.key)
		f.require(len(state.Holders) == holders && len(state.Waiters) == waiters, "%d holders and %d waiters", len(state.Holders), len(state.Waiters))
		slices.SortFunc(state.Holders, func(a, b watchlock.Holder) int { return strings.Compare(a.Token, b.Token) })
		for i, got := range slices.Concat(state.Holders, state.Waiters) {
			f.require(got.Token == tokens[i] && got.Weight == weight, "entry %d is %+v", i, got)
		}
	})
}

func TestInspectSaysWhenADescriptionIsTooLongForItsTime(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		f.mustLock(m.Mutex(f.key))
		places := make([]redis.Z, 5000)
		for i := range places {
			places[i] = redis.Z{Member: fmt.Sprint(time.Now().Add(time.Hour).UnixMilli(), " -1 1 - - ", i), Score: float64(1 + i)}
		}
		f.requireNoError(f.redis.ZAdd(f.ctx, keyname.Queue(f.key), places...).Err())
		f.requireNoError(errorOf(m.Inspect(f.ctx, f.key)))

		proxy.Delay(600 * time.Millisecond)
		f.requireAllFailWith("of a longer description", map[string]error{"Inspect": errorOf(m.Inspect(f.ctx, f.key))})
	})
}

const longestKey = 65536

func TestOverlongKeyIsRefusedByEveryCallBeforeAnyIO(t *testing.T) {
	f := newOfflineFixture(t)
	m, key := f.newManager(), strings.Repeat("k", longestKey+1)
	all := f.acquireCalls(f.ctx, m, key)
	maps.Copy(all, otherCalls(f.ctx, m, key))
	all["Semaphore.TryDo"] = m.Semaphore(key, 2).TryDo(f.ctx, 1, f.mustNotRun)
	all["Watch"], all["List"] = nil, nil
	for _, err := range m.Watch(f.ctx, key) {
		all["Watch"] = err
	}
	for _, err := range m.List(f.ctx, key) {
		all["List"] = err
	}
	f.requireAllFailWith("65537 bytes, and the most is 65536", all)
	for method, err := range all {
		f.require(len(fmt.Sprint(err)) < 2000, "%s's error repeats the whole key", method)
	}
}

func TestLongestKeyIsLockedQueuedForAndFenced(t *testing.T) {
	onRedis(t, func(f *fixture) {
		f.key = strings.Repeat("k", longestKey)
		holder := f.mustLock(f.newMutex(watchlock.WithFencing()))
		waiting := f.startLock(f.newMutex(watchlock.WithFencing()))
		f.awaitWaiters(f.key, 1)
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireNoError(waiting.awaitResult())
	})
}

func TestTryAcquireNeverCallsTheDeadHoldersPermitsLocked(t *testing.T) {
	aloneOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		sem := m.Semaphore(f.key, deadShares+1)
		f.mustAcquire(sem.Acquire(f.ctx, 1))
		f.addDeadShares(deadShares)
		proxy.Delay(2 * time.Millisecond)
		_, err := sem.TryAcquire(f.ctx, deadShares)
		f.require(err == nil || errors.Is(err, watchlock.ErrUnavailable), "got error %v, though the permits are free", err)
	})
}
