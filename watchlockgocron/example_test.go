package watchlockgocron_test

import (
	"context"
	"fmt"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/go-co-op/gocron/v2"
	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/watchlockgocron"
)

func ExampleLocker() {
	server := must(miniredis.Run())
	defer server.Close()
	locks := watchlock.New(redis.NewClient(&redis.Options{Addr: server.Addr()}))
	defer locks.Close()

	locker := must(watchlockgocron.NewLocker(locks, "cron:", 30*time.Second))
	scheduler := must(gocron.NewScheduler(gocron.WithDistributedLocker(locker)))
	defer func() { _ = scheduler.Shutdown() }()

	done := make(chan struct{})
	task := locker.Guard("report", func(ctx context.Context) error {
		defer close(done)
		lease, _ := watchlock.FromContext(ctx)
		fmt.Println("running under", lease.Key())
		return nil
	})
	must(scheduler.NewJob(gocron.DurationJob(time.Hour), gocron.NewTask(task),
		gocron.WithName("report"), gocron.WithStartAt(gocron.WithStartImmediately())))
	scheduler.Start()
	<-done
	// Output: running under cron:report
}
