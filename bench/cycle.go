package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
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
// second that follow a warm-up. Each goroutine times whole steps, so that slow ones
// are not rounded, and keeps up the load until all have finished timing.
func rate(steps []step) (float64, error) {
	var warm, over atomic.Bool
	defer time.AfterFunc(*duration/5, func() { warm.Store(true) }).Stop()
	defer time.AfterFunc(*duration/5+*duration, func() { over.Store(true) }).Stop()
	var timed atomic.Int64
	rates := make([]float64, len(steps))
	group, running := errgroup.WithContext(context.Background())
	for i, step := range steps {
		group.Go(func() error {
			ctx, cancel := context.WithCancel(running) // its own, or they would contend for it
			defer cancel()
			if _, err := repeat(ctx, step, warm.Load); err != nil {
				return err
			}
			began := time.Now()
			count, err := repeat(ctx, step, over.Load)
			if err != nil {
				return err
			}
			rates[i] = float64(count) / time.Since(began).Seconds()
			timed.Add(1)
			_, err = repeat(ctx, step, func() bool { return timed.Load() == int64(len(steps)) })
			return err
		})
	}
	err := group.Wait()
	var sum float64
	for _, r := range rates {
		sum += r
	}
	return sum, err
}

// repeat does step at least once, and returns how often.
func repeat(ctx context.Context, step step, enough func() bool) (int, error) {
	for count := 1; ; count++ {
		if err := step(ctx); err != nil || enough() {
			return count, err
		}
	}
}

// cycleFigures returns cycleMetrics for steps that make two calls each.
func cycleFigures(steps []step) (figures, error) {
	perSecond, err := rate(steps)
	return figures{perSecond, 1000 * float64(len(steps)) / perSecond / 2}, err
}

func lockAndUnlock(mu mutex) step {
	return func(ctx context.Context) error {
		if err := mu.Lock(ctx); err != nil {
			return err
		}
		return mu.Unlock(ctx)
	}
}

func cycle(goroutines int) measure {
	return func(lib library, at endpoint) (figures, error) {
		newMutex, err := lib.connect(at, defaultTTL)
		if err != nil {
			return nil, err
		}
		steps := make([]step, goroutines)
		for i := range steps {
			steps[i] = lockAndUnlock(newMutex(fmt.Sprint("job:", i)))
		}
		return cycleFigures(steps)
	}
}

// allocations counts the whole process's, so those of background goroutines too.
func allocations(lib library, at endpoint) (figures, error) {
	newMutex, err := lib.connect(at, defaultTTL)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	step, cycles := lockAndUnlock(newMutex("job:0")), scaled(2000)
	var before, after runtime.MemStats
	for range 2 { // the first pass is the warm-up
		runtime.ReadMemStats(&before)
		for range cycles {
			if err := step(ctx); err != nil {
				return nil, err
			}
		}
		runtime.ReadMemStats(&after)
	}
	return figures{
		float64(after.Mallocs-before.Mallocs) / float64(cycles), float64(after.TotalAlloc-before.TotalAlloc) / float64(cycles),
	}, nil
}

func pinger(rdb redis.UniversalClient) step {
	return func(ctx context.Context) error { return rdb.Ping(ctx).Err() }
}

// pingTwice is the least that a lock and an unlock can take on a connection of
// their own. Its time for a call is the real round trip.
func pingTwice(goroutines int) entrant {
	return entrant{"two PINGs", true, func(at endpoint) (figures, error) {
		ping := pinger(at.client())
		twice := func(ctx context.Context) error { return errors.Join(ping(ctx), ping(ctx)) }
		return cycleFigures(slices.Repeat([]step{twice}, goroutines))
	}}
}

// setAndDelete is the most that 256 keys can do with no script and no bookkeeping.
func setAndDelete(at endpoint) (figures, error) {
	const depth, token = 128, "019b5630-7d5e-7c3a-9f0e-3c1d2b4a5e6f"
	rdb := at.client()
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
	result, err := cycleFigures(steps)
	result[0] *= depth
	return result, err
}
