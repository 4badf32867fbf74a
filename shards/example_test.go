package shards_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/shards"
)

// Every replica makes the same call. This one is alone, and so gets every shard.
func ExampleRun() {
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	client := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer client.Close()
	locks := watchlock.New(client)
	defer locks.Close()

	regions := []string{"eu", "us", "asia"}
	ctx, shutDown := context.WithCancel(context.Background())
	var starting sync.WaitGroup
	starting.Add(len(regions))
	go func() {
		starting.Wait()
		shutDown()
	}()

	err = shards.Run(ctx, locks, "orders", regions, func(ctx context.Context, region string) error {
		fmt.Println("consuming", region)
		starting.Done()
		<-ctx.Done() // the shard must move, its lease is lost, or the worker is shutting down
		return nil
	})
	fmt.Println("shut down:", errors.Is(err, context.Canceled))
	// Unordered output:
	// consuming eu
	// consuming us
	// consuming asia
	// shut down: true
}
