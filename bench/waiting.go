package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
)

const contestedKey = "contested"

// rivals returns n mutexes on one key, each with a client of its own.
func rivals(lib library, addr string, n int) ([]mutex, error) {
	mutexes := make([]mutex, n)
	for i := range mutexes {
		newMutex, err := lib.connect(addr, defaultTTL)
		if err != nil {
			return nil, err
		}
		mutexes[i] = newMutex(contestedKey)
	}
	return mutexes, nil
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func handOff(lib library, addr string) (figures, error) {
	pair, err := rivals(lib, addr, 2)
	if err != nil {
		return nil, err
	}
	var delays []float64
	for began := time.Now(); time.Since(began) < *duration; {
		delay, err := handOffOnce(pair[0], pair[1])
		if err != nil {
			return nil, err
		}
		delays = append(delays, microseconds(delay))
	}
	return figures{median(delays)}, nil
}

// handOffOnce counts a wake-up that never comes as a second's delay.
func handOffOnce(holder, waiter mutex) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if err := holder.Lock(ctx); err != nil {
		return 0, err
	}
	var woke time.Time
	var group errgroup.Group
	group.Go(func() error {
		waitCtx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		err := waiter.Lock(waitCtx)
		woke = time.Now()
		switch {
		case err == nil:
			return waiter.Unlock(ctx)
		case waitCtx.Err() == nil:
			return err
		}
		return nil
	})
	time.Sleep(retryEvery/2 + rand.N(retryEvery)) // at any point in a poller's cycle
	released := time.Now()
	err := errors.Join(holder.Unlock(ctx), group.Wait())
	return woke.Sub(released), err
}

// contend counts a wait that is still going on at the end as ending there.
func contend(lib library, addr string) (figures, error) {
	mutexes, err := rivals(lib, addr, 16)
	if err != nil {
		return nil, err
	}
	var acquisitions atomic.Int64
	var group errgroup.Group
	worst := make([]time.Duration, len(mutexes))
	end := time.Now().Add(*duration)
	for i, mu := range mutexes {
		group.Go(func() error {
			ctx, cancel := context.WithDeadline(context.Background(), end)
			defer cancel()
			for {
				asked := time.Now()
				err := mu.Lock(ctx)
				worst[i] = max(worst[i], time.Since(asked))
				if err == nil {
					acquisitions.Add(1)
					time.Sleep(time.Millisecond)
					err = mu.Unlock(ctx)
				}
				if over := !time.Now().Before(end); over {
					return nil
				} else if err != nil {
					return err
				}
			}
		})
	}
	err = group.Wait()
	return figures{microseconds(slices.Max(worst)) / 1000, float64(acquisitions.Load()) / duration.Seconds()}, err
}

// drainQueue times the first hand-offs down a long queue, while it is still long.
func drainQueue(waiters int) measure {
	return func(lib library, addr string) (figures, error) {
		waiters := scaled(waiters)
		ctx, cancel := context.WithTimeout(context.Background(), trialTimeout)
		defer cancel()
		newMutex, err := lib.connect(addr, defaultTTL)
		if err != nil {
			return nil, err
		}
		first := newMutex(contestedKey)
		if err := first.Lock(ctx); err != nil {
			return nil, err
		}
		entries := make(chan time.Time, waiters)
		var group errgroup.Group
		for range waiters {
			group.Go(func() error {
				mu := newMutex(contestedKey)
				if err := mu.Lock(ctx); err != nil {
					return err
				}
				entries <- time.Now()
				return mu.Unlock(ctx)
			})
		}
		if err := errors.Join(awaitQueue(ctx, addr, waiters), first.Unlock(ctx), group.Wait()); err != nil {
			return nil, err
		}
		gaps, last := make([]float64, scaled(500)), <-entries
		for i := range gaps {
			next := <-entries
			gaps[i], last = microseconds(next.Sub(last)), next
		}
		return figures{median(gaps)}, nil
	}
}

func awaitQueue(ctx context.Context, addr string, waiters int) error {
	locks := watchlock.New(redis.NewClient(&redis.Options{Addr: addr}))
	for queued := 0; queued < waiters; time.Sleep(200 * time.Millisecond) {
		state, err := locks.Inspect(ctx, contestedKey)
		if err != nil {
			return err
		}
		queued = len(state.Waiters)
	}
	return nil
}
