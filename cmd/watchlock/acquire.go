package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"
)

// acquireUnlessSignalled holds nothing, not even a place in the queue, if it
// returns a signal.
func (j *job) acquireUnlessSignalled(ctx context.Context, d *endpoint.Deployment, signals <-chan os.Signal) (lease *watchlock.Lease, sig os.Signal, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		lease, err = j.acquire(ctx, d)
	}()
	select {
	case <-done:
		return lease, nil, err
	case sig = <-signals:
	}
	cancel()
	if <-done; err == nil {
		_ = lease.Release(ctx) // if this fails, the lock lapses
	}
	return nil, sig, nil
}

func (j *job) acquire(ctx context.Context, d *endpoint.Deployment) (*watchlock.Lease, error) {
	// A try comes first because it fails promptly, where a wait would ride out
	// a dead server for a whole TTL. It also gives the shortest -w one chance.
	began := time.Now()
	lease, err := j.take(ctx, d, false)
	if err == nil {
		return lease, nil
	}
	if !errors.Is(err, watchlock.ErrLocked) {
		return nil, unavailable(d, err)
	}
	if j.nonblock {
		j.tellHolders(ctx, d, "%s is held by %s")
		return nil, exitError{status: j.conflictStatus}
	}

	j.tellHolders(ctx, d, "waiting for %s, held by %s")
	waitCtx := ctx
	if j.wait.Duration > 0 {
		var cancel context.CancelFunc
		waitCtx, cancel = context.WithDeadline(ctx, began.Add(j.wait.Duration))
		defer cancel()
	}
	if lease, err = j.take(waitCtx, d, true); err != nil && waitCtx.Err() != nil {
		// Time also runs out on a server that has died, which -E must not hide.
		// A last try tells the two apart, and needs no more rights than the wait.
		lease, err = j.take(ctx, d, false)
	}
	switch {
	case errors.Is(err, watchlock.ErrLocked):
		return nil, exitError{status: j.conflictStatus}
	case err != nil:
		return nil, unavailable(d, err)
	}
	return lease, nil
}

// take asks for the kind of lock that the flags name.
func (j *job) take(ctx context.Context, d *endpoint.Deployment, wait bool) (*watchlock.Lease, error) {
	options := []watchlock.Option{
		watchlock.WithTTL(j.ttl.Duration), watchlock.WithGrace(j.grace.Duration),
		watchlock.WithMinHold(j.minHold.Duration), watchlock.WithMaxHold(j.maxHold.Duration),
	}
	if !d.IsQuorum() {
		options = append(options, watchlock.WithFencing())
	}
	switch {
	case j.limit > 0 && wait:
		return d.Locks.Semaphore(j.key, j.limit, options...).Acquire(ctx, 1)
	case j.limit > 0:
		return d.Locks.Semaphore(j.key, j.limit, options...).TryAcquire(ctx, 1)
	case j.shared && wait:
		return d.Locks.RWMutex(j.key, options...).RLock(ctx)
	case j.shared:
		return d.Locks.RWMutex(j.key, options...).TryRLock(ctx)
	}
	mu := d.Locks.Mutex(j.key, options...)
	lock := mu.TryLock
	if wait {
		lock = mu.Lock
	}
	err := lock(ctx)
	return mu.Lease(), err
}

// tellHolders speaks only to a terminal: under cron, any output becomes mail.
func (j *job) tellHolders(ctx context.Context, d *endpoint.Deployment, format string) {
	if !term.IsTerminal(int(os.Stderr.Fd())) {
		return
	}
	holders := "another"
	if state, err := d.Locks.Inspect(ctx, j.key); err == nil {
		holders = describeHolders(state)
	}
	say(fmt.Sprintf(format, quote(j.key), holders))
}
