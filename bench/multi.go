package main

import (
	"context"
	"fmt"
	"time"

	"github.com/bsm/redislock"

	"github.com/watchlock/watchlock"
)

func manyKeys() []string {
	keys := make([]string, 300)
	for i := range keys {
		keys[i] = fmt.Sprint("job:", i)
	}
	return keys
}

func multiMutex(at endpoint) (figures, error) {
	mu := watchlock.New(at.client()).MultiMutex(manyKeys())
	return timeCalls(mu.Lock, mu.Unlock)
}

func obtainMulti(at endpoint) (figures, error) {
	locks, keys := redislock.New(at.client()), manyKeys()
	var held *redislock.Lock
	return timeCalls(func(ctx context.Context) (err error) {
		held, err = locks.ObtainMulti(ctx, keys, defaultTTL, nil)
		return err
	}, func(ctx context.Context) error { return held.Release(ctx) })
}

func pingForEachCall(at endpoint) (figures, error) {
	ping := pinger(at.client())
	return timeCalls(ping, ping)
}

// timeCalls makes the calls in turn, again and again, and returns each one's median
// in milliseconds. It leaves out the first pass, which connects and loads scripts.
func timeCalls(calls ...step) (figures, error) {
	ctx, cancel := context.WithTimeout(context.Background(), trialTimeout)
	defer cancel()
	var passes []figures
	for began := time.Now(); len(passes) < 2 || time.Since(began) < *duration; {
		var pass figures
		for _, call := range calls {
			called := time.Now()
			if err := call(ctx); err != nil {
				return nil, err
			}
			pass = append(pass, microseconds(time.Since(called))/1000)
		}
		passes = append(passes, pass)
	}
	medians := make(figures, len(calls))
	for i := range medians {
		medians[i] = median(column(passes[1:], i))
	}
	return medians, nil
}
