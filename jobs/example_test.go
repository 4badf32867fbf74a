package jobs_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/jobs"
)

// embedded returns a Manager on a server inside this process, and a function that closes both.
func embedded() (*watchlock.Manager, func()) {
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	client := redis.NewClient(&redis.Options{Addr: server.Addr()})
	locks := watchlock.New(client)
	return locks, func() {
		_, _ = locks.Close(), client.Close()
		server.Close()
	}
}

func ExampleOnce() {
	locks, closeAll := embedded()
	defer closeAll()

	for range 2 { // as two replicas would when they start
		ran, err := jobs.Once(context.Background(), locks, "migrate:v42", 24*time.Hour, func(context.Context) error {
			fmt.Println("migrating")
			return nil
		})
		fmt.Println(ran, err)
	}
	// Output:
	// migrating
	// true <nil>
	// false <nil>
}

func ExampleEvery() {
	locks, closeAll := embedded()
	defer closeAll()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	runs := 0
	err := jobs.Every(ctx, locks, "report", 100*time.Millisecond, func(_ context.Context, tick time.Time) error {
		fmt.Println("a report for a round time:", tick.UnixMilli()%100 == 0)
		if runs++; runs == 2 {
			stop()
		}
		return nil
	})
	fmt.Println(err)
	// Output:
	// a report for a round time: true
	// a report for a round time: true
	// context canceled
}
