package main

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// contend counts a wait that is still going on at the end as ending there.
func contend(sleep func(time.Duration)) measure {
	return func(lib library, at endpoint) (figures, error) {
		mutexes, err := rivals(lib, at, 16)
		if err != nil {
			return nil, err
		}
		var acquisitions atomic.Int64
		var group errgroup.Group
		worst := make([]time.Duration, len(mutexes))
		length := 3 * *duration // a starved poller waits for most of a second
		end := time.Now().Add(length)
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
						sleep(time.Millisecond)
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
		return figures{microseconds(slices.Max(worst)) / 1000, float64(acquisitions.Load()) / length.Seconds()}, err
	}
}

// sleepExactly sleeps in the kernel. Go's poller waits in whole milliseconds, so
// network traffic during a time.Sleep stretches it, and each library's differently.
func sleepExactly(d time.Duration) {
	for end := time.Now().Add(d); d > 0; d = time.Until(end) {
		timeout := unix.NsecToTimeval(int64(d))
		_, _ = unix.Select(0, nil, nil, nil, &timeout) // a signal only cuts it short
	}
}
