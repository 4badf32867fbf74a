package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"
)

// patience bounds a wait that ought to be short.
const patience = 10 * time.Second

// A step does some cycles of a work.
type step func(context.Context) error

// rate repeats each step in a goroutine of its own, and returns the steps a
// second that follow a warm-up.
func rate(steps []step) (float64, error) {
	var count atomic.Int64
	var group errgroup.Group
	running, stop := context.WithCancel(context.Background())
	for _, step := range steps {
		group.Go(func() error {
			ctx, cancel := context.WithCancel(running) // its own, or they would contend for it
			defer cancel()
			for {
				if err := step(ctx); ctx.Err() != nil {
					return nil
				} else if err != nil {
					return err
				}
				count.Add(1)
			}
		})
	}
	time.Sleep(*duration / 10)
	before, began := count.Load(), time.Now()
	time.Sleep(*duration)
	perSecond := float64(count.Load()-before) / time.Since(began).Seconds()
	stop()
	return perSecond, group.Wait()
}

func cycle(goroutines int) measure {
	return func(lib library, addr string) (figures, error) {
		newMutex, err := lib.connect(addr, defaultTTL)
		if err != nil {
			return nil, err
		}
		steps := make([]step, goroutines)
		for i := range steps {
			mu := newMutex(fmt.Sprint("job:", i))
			steps[i] = func(ctx context.Context) error {
				if err := mu.Lock(ctx); err != nil {
					return err
				}
				return mu.Unlock(ctx)
			}
		}
		perSecond, err := rate(steps)
		return figures{perSecond}, err
	}
}

// pingTwice is the least that a lone lock and unlock can take.
func pingTwice(addr string) (figures, error) {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	perSecond, err := rate([]step{func(ctx context.Context) error { return rdb.Ping(ctx).Err() }})
	return figures{perSecond / 2}, err
}

// setAndDelete is the most that 256 keys can do with no script and no bookkeeping.
func setAndDelete(addr string) (figures, error) {
	const depth, token = 128, "019b5630-7d5e-7c3a-9f0e-3c1d2b4a5e6f"
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	steps := make([]step, 2)
	for i := range steps {
		keys := make([]string, depth)
		for j := range keys {
			keys[j] = fmt.Sprint("job:", i*depth+j)
		}
		steps[i] = func(ctx context.Context) error {
			pipe := rdb.Pipeline()
			for _, key := range keys {
				pipe.SetNX(ctx, key, token, defaultTTL)
			}
			if _, err := pipe.Exec(ctx); err != nil {
				return err
			}
			for _, key := range keys {
				pipe.Del(ctx, key)
			}
			_, err := pipe.Exec(ctx)
			return err
		}
	}
	perSecond, err := rate(steps)
	return figures{perSecond * depth}, err
}
