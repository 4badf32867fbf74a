//nolint:errcheck // a deferred Unlock or Release is the idiom that these examples teach
package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

// embeddedRedis stands in for redis.NewClient, so that the examples need no server.
func embeddedRedis() (rdb *redis.Client, stop func()) {
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	server.ClockTTL(true)
	rdb = redis.NewClient(&redis.Options{Addr: server.Addr()})
	return rdb, func() {
		_ = rdb.Close()
		server.Close()
	}
}

// A lock is renewed in the background from Lock to Unlock.
func ExampleMutex() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	mu := locks.Mutex("reports:daily")
	if err := mu.Lock(ctx); err != nil { // ctx bounds the wait, never the hold
		fmt.Println(err)
		return
	}
	defer mu.Unlock(ctx)

	// Work under this context: it ends before anyone else can get the lock.
	work := mu.Lease().Context()
	fmt.Println("held:", work.Err() == nil)

	err := locks.Mutex("reports:daily").TryLock(ctx)
	fmt.Println("a rival is refused:", errors.Is(err, watchlock.ErrLocked))
	// Output:
	// held: true
	// a rival is refused: true
}

// Do locks, runs the work, and unlocks even if the work panics.
func ExampleMutex_Do() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	err := locks.Mutex("reports:daily").Do(ctx, func(ctx context.Context) error {
		// ctx ends if the lock is lost, so pass it to all that the work calls.
		return rdb.Set(ctx, "reports:latest", "42 orders", 0).Err()
	})
	switch {
	case errors.Is(err, watchlock.ErrLost):
		fmt.Println("the lock did not last, so the report may be incomplete")
	case err != nil:
		fmt.Println(err)
	default:
		fmt.Println("report built")
	}
	// Output: report built
}

// Readers share the lock, and keep writers out.
func ExampleRWMutex() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	rw := locks.RWMutex("catalog")
	for range 2 {
		reader, err := rw.RLock(ctx)
		if err != nil {
			fmt.Println(err)
			return
		}
		defer reader.Release(ctx)
		fmt.Println("reading")
	}

	fmt.Println("writing:", rw.TryLock(ctx))
	// Output:
	// reading
	// reading
	// writing: watchlock "catalog": already locked
}

// A fleet shares four GPUs, and a job may need several.
func ExampleSemaphore() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	gpus := locks.Semaphore("gpus", 4)
	training, err := gpus.Acquire(ctx, 3)
	if err != nil {
		fmt.Println(err)
		return
	}
	defer training.Release(ctx)

	job := func(context.Context) error { return nil }
	fmt.Println("one more:", gpus.Do(ctx, 1, job))
	_, err = gpus.TryAcquire(ctx, 2)
	fmt.Println("two more:", err)
	// Output:
	// one more: <nil>
	// two more: watchlock "gpus": already locked
}

// Transfers in opposite directions cannot deadlock, whatever the order of the keys.
func ExampleManager_MultiMutex() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	transfer := func(from, to string) error {
		both := locks.MultiMutex([]string{"account:" + from, "account:" + to})
		return both.Do(ctx, func(context.Context) error {
			fmt.Println(from, "pays", to)
			return nil
		})
	}

	results := make(chan error)
	go func() { results <- transfer("alice", "bob") }()
	go func() { results <- transfer("bob", "alice") }()
	if err := errors.Join(<-results, <-results); err != nil {
		fmt.Println(err)
	}
	// Unordered output:
	// alice pays bob
	// bob pays alice
}

// Every replica starts an hourly job, and one runs it, however quickly it finishes.
func ExampleWithMinHold() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	for replica := range 3 {
		mu := locks.Mutex("cron:invoices", watchlock.WithMinHold(30*time.Minute))
		err := mu.TryDo(ctx, func(context.Context) error {
			fmt.Println("replica", replica, "sends the invoices")
			return nil
		})
		if errors.Is(err, watchlock.ErrLocked) {
			fmt.Println("replica", replica, "skips")
		} else if err != nil {
			fmt.Println(err)
		}
	}
	// Output:
	// replica 0 sends the invoices
	// replica 1 skips
	// replica 2 skips
}

// A job that hangs does not keep its lock for ever.
func ExampleWithMaxHold() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	mu := locks.Mutex("imports", watchlock.WithMaxHold(50*time.Millisecond))
	err := mu.Do(ctx, func(ctx context.Context) error {
		<-ctx.Done() // a call that never answers
		return ctx.Err()
	})
	fmt.Println("lost:", errors.Is(err, watchlock.ErrLost))
	// Output: lost: true
}

// Every replica calls Lead, and one at a time runs the function.
func ExampleMutex_Lead() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	ctx, shutDown := context.WithCancel(ctx)
	defer shutDown()

	err := locks.Mutex("scheduler").Lead(ctx, func(ctx context.Context) error {
		fmt.Println("leading")
		shutDown() // as SIGTERM would, some time later

		<-ctx.Done() // on shutdown, or on loss, after which Lead contends again
		fmt.Println("stepping down")
		return nil
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output:
	// leading
	// stepping down
}

// A lock goes with a job from one process to another, and is never free in between.
func ExampleMutex_Detach() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	producer := locks.Mutex("video:42")
	if err := producer.Lock(ctx); err != nil {
		fmt.Println(err)
		return
	}
	ticket, err := producer.Detach(ctx) // send it with the job
	if err != nil {
		fmt.Println(err)
		return
	}

	// In another process, within one TTL:
	worker := locks.Mutex("video:42")
	if err := worker.Resume(ctx, ticket); err != nil {
		fmt.Println(err)
		return
	}
	defer worker.Unlock(ctx)
	fmt.Println("resumed")

	err = locks.Mutex("video:42").Resume(ctx, ticket)
	fmt.Println("a second delivery is refused:", errors.Is(err, watchlock.ErrNotHeld))
	// Output:
	// resumed
	// a second delivery is refused: true
}

// A store that remembers the highest fence refuses a holder that was paused past its lease.
func ExampleWithFencing() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	// In SQL: UPDATE ledger SET fence = $1, ... WHERE fence <= $1
	var highest int64
	write := func(fence int64) (accepted bool) {
		highest = max(highest, fence)
		return fence == highest
	}

	mu := locks.Mutex("ledger", watchlock.WithFencing())
	var fences []int64
	for range 2 {
		err := mu.Do(ctx, func(ctx context.Context) error {
			lease, _ := watchlock.FromContext(ctx)
			fences = append(fences, lease.Fence())
			fmt.Println("the holder writes:", write(lease.Fence()))
			return nil
		})
		if err != nil {
			fmt.Println(err)
			return
		}
	}
	fmt.Println("the first holder writes late:", write(fences[0]))
	// Output:
	// the holder writes: true
	// the holder writes: true
	// the first holder writes late: false
}

// Any process can ask who holds a lock.
func ExampleManager_Inspect() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	mu := locks.Mutex("reports:daily", watchlock.WithLabel("worker-7"))
	if err := mu.Lock(ctx); err != nil {
		fmt.Println(err)
		return
	}
	defer mu.Unlock(ctx)

	state, err := locks.Inspect(ctx, "reports:daily")
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(state.Kind, "with", len(state.Waiters), "waiters")
	for _, holder := range state.Holders {
		fmt.Println(holder.Label, "is", holder.Status)
	}
	// Output:
	// mutex with 0 waiters
	// worker-7 is holding
}
