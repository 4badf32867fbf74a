package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
)

func TestSemaphoreTryDoRunsOnlyIfThePermitsAreFree(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		sem, failure := f.newManager().Semaphore(f.key, 3), errors.New("the work failed")
		err := sem.TryDo(f.ctx, 2, func(ctx context.Context) error {
			f.require(watchlock.Holding(ctx, f.key), "the work holds nothing")
			f.requireErrorIs(sem.TryDo(f.ctx, 2, f.mustNotRun), watchlock.ErrLocked)
			return sem.TryDo(f.ctx, 1, func(context.Context) error { return failure })
		})
		f.requireErrorIs(err, failure)
		f.requireKeyFree(f.key)
		f.requireErrorContains(sem.TryDo(f.ctx, 4, f.mustNotRun), "cannot take 4 permits")
		f.requireErrorContains(sem.TryDo(f.ctx, 1, nil), "nil")
	})
}

func TestRollingResizeHasNoErrorsAndKeepsToTheLargerSize(t *testing.T) {
	for _, sizes := range [][2]int{{4, 3}, {3, 5}} {
		from, to := sizes[0], sizes[1]
		t.Run(fmt.Sprint(from, "-to-", to), func(t *testing.T) {
			onEveryDeploymentButQuorum(t, func(f *fixture) {
				room := &occupancy{limit: int64(max(from, to))}
				var workers errgroup.Group
				for worker := range 8 {
					m, weight := f.newManager(watchlock.WithResizing()), 1+worker%2
					workers.Go(func() error {
						for turn := range 20 {
							size := from
							if turn > 2*worker {
								size = to
							}
							if err := m.Semaphore(f.key, size).Do(f.ctx, weight, room.visit(weight)); err != nil {
								return err
							}
						}
						return nil
					})
				}
				f.requireNoError(workers.Wait())
				f.requireKeyFree(f.key)
			})
		})
	}
}

func TestEachRequestKeepsToTheSizeThatItNames(t *testing.T) {
	onEveryDeploymentButQuorum(t, func(f *fixture) {
		m := f.newManager(append(withoutPolling, watchlock.WithResizing())...)
		three, five := m.Semaphore(f.key, 3), m.Semaphore(f.key, 5)
		old := f.mustAcquire(three.Acquire(f.ctx, 3))
		first, second := f.mustAcquire(five.TryAcquire(f.ctx, 1)), f.mustAcquire(five.TryAcquire(f.ctx, 1))
		f.requireRefused(five.TryAcquire(f.ctx, 1))
		f.require(f.inspect(f.key).Size == 5, "the size is %d", f.inspect(f.key).Size)
		f.requireErrorIs(errorOf(f.newManager().Semaphore(f.key, 3).TryAcquire(f.ctx, 1)), watchlock.ErrSizeMismatch)

		waiter, granted := f.startShare(1, func(ctx context.Context) (*watchlock.Lease, error) { return three.Acquire(ctx, 2) })
		f.requireNoError(old.Release(f.ctx))
		waiter.requireBlocked() // two more would be four
		f.requireNoError(first.Release(f.ctx))
		granted()
		f.requireNoError(second.Release(f.ctx))
	})
}

// roundTrips returns how many a call takes through a proxy that delays each way by 5 ms.
func roundTrips(call func()) int {
	began := time.Now()
	call()
	return int(time.Since(began).Round(10*time.Millisecond) / (10 * time.Millisecond))
}

// newDistantClient has all the connections that a Manager can use open already, since
// a handshake is round trips too, and the scheduler decides how many batches a burst makes.
func (f *fixture) newDistantClient(server int) redis.UniversalClient {
	proxy, options := f.newProxy(server)
	proxy.Delay(5 * time.Millisecond)
	client := f.newClient(options)
	var pings errgroup.Group
	for range redis.DefaultPipelinePoolSize {
		pings.Go(func() error {
			return errorOf(client.Pipelined(f.ctx, func(pipe redis.Pipeliner) error { return pipe.Ping(f.ctx).Err() }))
		})
	}
	f.requireNoError(pings.Wait())
	return client
}

func TestManyKeysTakeFewRoundTrips(t *testing.T) {
	test := func(f *fixture) {
		var clients []redis.UniversalClient
		for server := range f.servers {
			clients = append(clients, f.newDistantClient(server))
		}
		var keys []string
		for i := range 300 {
			keys = append(keys, fmt.Sprintf("%03d", i))
		}
		mu := f.newManagerOn(clients).MultiMutex(keys)
		f.requireNoError(f.mustLock(mu).Unlock(f.ctx)) // it finds out whether calls can be merged
		f.sleep(time.Second)
		requireAtMost := func(most int, what string, call func()) {
			f.Helper()
			n := roundTrips(call)
			f.require(n <= most, "%s took %d round trips, want at most %d", what, n, most)
		}
		requireAtMost(2, "Lock", func() { f.mustLock(mu) })
		requireAtMost(2, "Unlock", func() { f.requireNoError(mu.Unlock(f.ctx)) })

		// A busy key makes five steps of it. Each may take several batches.
		f.sleep(time.Second)
		rival := f.mustLock(f.newManager().Mutex(keys[150]))
		requireAtMost(15, "a refused TryLock", func() { f.requireErrorIs(mu.TryLock(f.ctx), watchlock.ErrLocked) })
		f.requireKeyFree(keys[0])
		f.requireKeyFree(keys[299])
		if f.quorum {
			return // its waiters poll
		}
		waiting := f.startLock(mu)
		requireAtMost(15, "reaching the queue", func() { f.awaitWaiters(keys[150], 1) })
		f.requireKeyFree(keys[299]) // to hold a later key could deadlock
		f.sleep(time.Second)
		f.requireNoError(rival.Unlock(f.ctx))
		// After a wait it takes the remaining keys one by one, so that it keeps its turn.
		requireAtMost(len(keys[150:]), "the rest", func() { f.requireNoError(waiting.awaitResult()) })
	}
	inBubble(t, test)
	inQuorumBubble(t, test)
}
