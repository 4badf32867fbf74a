//nolint:errcheck // a deferred Unlock or Release is the idiom that these examples teach
package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

func embeddedServer() *miniredis.Miniredis {
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	server.ClockTTL(true)
	return server
}

// embeddedRedis stands in for redis.NewClient, so that the examples need no server.
func embeddedRedis() (rdb *redis.Client, stop func()) {
	server := embeddedServer()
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
		began := false // the job may fail with ErrLocked too, from a lock of its own
		err := mu.TryDo(ctx, func(context.Context) error {
			began = true
			fmt.Println("replica", replica, "sends the invoices")
			return nil
		})
		if !began && errors.Is(err, watchlock.ErrLocked) {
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
		producer.Unlock(ctx) // if ctx had ended, the lock is still held and renewed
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

	// This stands for UPDATE ledger SET fence = $1, ... WHERE fence <= $1.
	var highest int64
	update := func(fence int64) (rowsAffected int) {
		if highest > fence {
			return 0
		}
		highest = fence
		return 1
	}
	write := func(fence int64) error {
		if fence == 0 {
			return errors.New("the lock has no fence: it needs WithFencing")
		}
		if update(fence) == 0 { // SQL does not count this as an error
			return errors.New("a later holder has written")
		}
		return nil
	}

	mu := locks.Mutex("ledger", watchlock.WithFencing())
	var fences []int64
	for range 2 {
		err := mu.Do(ctx, func(ctx context.Context) error {
			lease, _ := watchlock.FromContext(ctx)
			fences = append(fences, lease.Fence())
			return write(lease.Fence())
		})
		if err != nil {
			fmt.Println(err)
			return
		}
		fmt.Println("the holder has written")
	}
	fmt.Println("the first holder writes late:", write(fences[0]))
	// Output:
	// the holder has written
	// the holder has written
	// the first holder writes late: a later holder has written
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
		fmt.Println("for over an hour:", time.Since(holder.Since) > time.Hour)
	}
	// Output:
	// mutex with 0 waiters
	// worker-7 is holding
	// for over an hour: false
}

// A follower learns where the leader is, and when it has gone.
func ExampleManager_Watch() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	leader := locks.Mutex("scheduler", watchlock.WithLabel("10.0.0.7:8080"))
	if err := leader.Lock(ctx); err != nil {
		fmt.Println(err)
		return
	}

	for state, err := range locks.Watch(ctx, "scheduler") {
		switch {
		case err != nil:
			fmt.Println(err) // after an outage, the watch goes on
		case len(state.Holders) == 0:
			fmt.Println("no leader")
			return
		default:
			fmt.Println("the leader is at", state.Holders[0].Label)
			leader.Unlock(ctx) // as it would on shutdown, some time later
		}
	}
	// Output:
	// the leader is at 10.0.0.7:8080
	// no leader
}

// A liveness probe finds work that goes on after losing its lock.
func ExampleManager_Health() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	fmt.Println("healthy:", locks.Health() == nil)
	mu := locks.Mutex("imports", watchlock.WithTTL(time.Second), watchlock.WithMaxHold(time.Millisecond))
	err := mu.Do(ctx, func(context.Context) error {
		for locks.Health() == nil { // work that ignores its context
			time.Sleep(10 * time.Millisecond)
		}
		fmt.Println("unhealthy, one TTL after the loss")
		return nil
	})
	fmt.Println("lost:", errors.Is(err, watchlock.ErrLost))
	fmt.Println("healthy:", locks.Health() == nil)
	// Output:
	// healthy: true
	// unhealthy, one TTL after the loss
	// lost: true
	// healthy: true
}

// Work keeps its lock for as long as it reports progress, however long that is.
func ExampleProgress() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	mu := locks.Mutex("imports", watchlock.WithProgressTimeout(time.Minute))
	err := mu.Do(ctx, func(ctx context.Context) error {
		for _, file := range []string{"a.csv", "b.csv"} {
			if err := rdb.SAdd(ctx, "imported", file).Err(); err != nil {
				return err
			}
			watchlock.Progress(ctx) // the next file has a minute of its own
		}
		return nil
	})
	fmt.Println(err)
	// Output: <nil>
}

// Work that hangs loses its lock.
func ExampleWithProgressTimeout() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	mu := locks.Mutex("imports", watchlock.WithProgressTimeout(50*time.Millisecond))
	err := mu.Do(ctx, func(ctx context.Context) error {
		<-ctx.Done() // a call that never answers
		return ctx.Err()
	})
	fmt.Println("lost:", errors.Is(err, watchlock.ErrLost))
	fmt.Println("stalled:", errors.Is(err, watchlock.ErrStalled))
	// Output:
	// lost: true
	// stalled: true
}

// Locks are not reentrant, so code that may run under one asks first.
func ExampleHolding() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	save := func(context.Context) error { return nil }
	saveLocked := func(ctx context.Context) error {
		if watchlock.Holding(ctx, "cart:7") {
			return save(ctx)
		}
		return locks.Mutex("cart:7").Do(ctx, save)
	}
	fmt.Println("alone:", saveLocked(ctx))

	err := locks.Mutex("cart:7").Do(ctx, func(ctx context.Context) error {
		fmt.Println("nested:", saveLocked(ctx))
		return locks.Mutex("cart:7").Do(ctx, save)
	})
	fmt.Println("refused without asking:", errors.Is(err, watchlock.ErrReentrant))
	// Output:
	// alone: <nil>
	// nested: <nil>
	// refused without asking: true
}

// A request waits briefly for its lock, and tells a busy one from an outage.
func ExampleWithMaxWait() {
	server := embeddedServer()
	defer server.Close()
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer rdb.Close()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	status := func() int {
		mu := locks.Mutex("order:9", watchlock.WithMaxWait(500*time.Millisecond))
		switch err := mu.Lock(ctx); {
		case errors.Is(err, watchlock.ErrLocked):
			return http.StatusConflict
		case errors.Is(err, watchlock.ErrUnavailable):
			return http.StatusServiceUnavailable
		case err != nil:
			return http.StatusInternalServerError
		}
		defer mu.Unlock(ctx)
		return http.StatusOK
	}

	rdb.Set(ctx, "order:9", "another holder", time.Minute)
	fmt.Println(status())
	server.SetError("LOADING Redis is loading the dataset in memory")
	fmt.Println(status())
	// Output:
	// 409
	// 503
}

// Logs and metrics group many keys under one name.
func ExampleWithName() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb, watchlock.WithObserver(func(_ context.Context, e watchlock.Event) {
		fmt.Println(e.Name, e.Kind, e.Key)
	}))
	defer locks.Close()
	ctx := context.Background()

	for _, key := range []string{"user:1", "user:2"} {
		if err := locks.Mutex(key, watchlock.WithName("user")).Do(ctx, func(context.Context) error { return nil }); err != nil {
			fmt.Println(err)
			return
		}
	}
	// Output:
	// user acquired user:1
	// user released user:1
	// user acquired user:2
	// user released user:2
}

// An alert is raised when renewal fails, and cleared when it works again.
func ExampleEventKind_renewalRecovered() {
	server := embeddedServer()
	defer server.Close()
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer rdb.Close()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	kinds := make(chan watchlock.EventKind, 100)
	mu := locks.Mutex("scheduler", watchlock.WithTTL(3*time.Second),
		watchlock.WithObserver(func(_ context.Context, e watchlock.Event) { kinds <- e.Kind }))
	if err := mu.Lock(ctx); err != nil {
		fmt.Println(err)
		return
	}
	defer mu.Unlock(ctx)

	server.SetError("LOADING Redis is loading the dataset in memory")
	for alerting := false; ; {
		switch kind := <-kinds; {
		case kind == watchlock.EventRenewalFailed && !alerting:
			alerting = true
			fmt.Println("alert raised")
			server.SetError("") // Redis is back
		case kind == watchlock.EventRenewalRecovered, kind == watchlock.EventLost:
			fmt.Println("alert cleared by", kind)
			return
		}
	}
	// Output:
	// alert raised
	// alert cleared by renewal_recovered
}

// While another library's clients share a key, contend as they do, so that they get their turn.
func ExampleWithoutQueue() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	rdb.SetNX(ctx, "reports:daily", "another library's token", 50*time.Millisecond)

	mu := locks.Mutex("reports:daily", watchlock.WithoutQueue(), watchlock.WithPollInterval(20*time.Millisecond))
	fmt.Println(mu.Do(ctx, func(context.Context) error { return nil }))
	// Output: <nil>
}

// A semaphore grows from 3 to 5 while a worker that names the old size still holds it.
func ExampleWithResizing() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	old, err := locks.Semaphore("gpus", 3, watchlock.WithResizing()).Acquire(ctx, 3)
	if err != nil {
		fmt.Println(err)
		return
	}
	defer old.Release(ctx)

	job := func(context.Context) error { return nil }
	err = locks.Semaphore("gpus", 5).Do(ctx, 2, job)
	fmt.Println("a mismatch without the option:", errors.Is(err, watchlock.ErrSizeMismatch))
	fmt.Println("with it:", locks.Semaphore("gpus", 5, watchlock.WithResizing()).Do(ctx, 2, job))
	// Output:
	// a mismatch without the option: true
	// with it: <nil>
}

// Work that finds no free permit is shed rather than queued.
func ExampleSemaphore_TryDo() {
	rdb, stop := embeddedRedis()
	defer stop()
	locks := watchlock.New(rdb)
	defer locks.Close()
	ctx := context.Background()

	exports := locks.Semaphore("exports", 1)
	err := exports.TryDo(ctx, 1, func(context.Context) error {
		// Meanwhile, in another request:
		fmt.Println("second:", exports.TryDo(ctx, 1, func(context.Context) error { return nil }))
		return nil
	})
	fmt.Println("first:", err)
	// Output:
	// second: watchlock "exports": already locked
	// first: <nil>
}
