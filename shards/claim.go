package shards

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/backoff"
)

// The pause before a fn that returned by itself is called again.
const (
	firstRestartPause = 100 * time.Millisecond
	maxRestartPause   = 30 * time.Second
)

var errMoved = errors.New("the shard is moving to another worker")

// A claim is one goroutine that waits for a shard, runs it and lets it go. A worker
// has at most one for each name, so even after a loss it never runs a shard twice.
type claim struct {
	cancel context.CancelCauseFunc
	// givenUp is set once the balancer has cancelled the claim. Only it uses this.
	givenUp bool
	// The claim's goroutine sets each of these once.
	held, lost, done atomic.Bool
}

// counts reports whether the claim fills a place in the quota. One that is lost
// does not, even if its fn hangs: another worker may be counting that shard.
func (c *claim) counts() bool { return !c.givenUp && !c.lost.Load() && !c.done.Load() }

func (c *claim) waiting() bool { return c.counts() && !c.held.Load() }

func (c *claim) giveUp() {
	c.givenUp = true
	c.cancel(errMoved)
}

// startClaim tries once for a shard that was seen free, and queues for any other.
func (w *worker) startClaim(ctx context.Context, name string, seen watchlock.State) {
	mutex := w.mutex(name)
	do := mutex.Do
	if seen.Kind == watchlock.KindFree && len(seen.Waiters) == 0 {
		do = mutex.TryDo
	}
	c := new(claim)
	ctx, c.cancel = context.WithCancelCause(ctx)
	w.claims[name] = c
	w.tasks.Go(func() {
		defer w.wakeUp()
		defer c.done.Store(true)
		defer c.cancel(nil)
		err := do(ctx, func(ctx context.Context) error {
			w.own(ctx, name, c)
			return nil
		})
		if c.held.Load() {
			if err != nil {
				w.logger.WarnContext(ctx, "shards: a hold did not end cleanly", "shard", name, "error", err)
			}
			return
		}
		if !busy(err) && withoutEndOf(ctx, err) != nil {
			w.report(ctx, "shards: cannot take a shard", err, "shard", name)
			backoff.Sleep(ctx, retryPause)
		}
	})
}

// own keeps fn running under a shard's lease until ctx ends.
func (w *worker) own(ctx context.Context, name string, c *claim) {
	c.held.Store(true)
	noteLoss := func() {
		if errors.Is(context.Cause(ctx), watchlock.ErrLost) {
			c.lost.Store(true)
			w.wakeUp()
		}
	}
	context.AfterFunc(ctx, noteLoss) // in case fn hangs
	defer noteLoss()                 // in case it returns before that has run

	for pause := firstRestartPause; ctx.Err() == nil; pause = min(2*pause, maxRestartPause) {
		began := time.Now()
		err := w.fn(ctx, name)
		if ctx.Err() != nil {
			var joined interface{ Unwrap() []error } // may hold more than the context's error
			if withoutEndOf(ctx, err) != nil || errors.As(err, &joined) {
				w.logger.ErrorContext(ctx, "shards: a shard failed as it stopped", "shard", name, "error", err)
			}
			return
		}
		if time.Since(began) >= maxRestartPause {
			pause = firstRestartPause
		}
		if err != nil {
			w.logger.ErrorContext(ctx, "shards: a shard failed", "shard", name, "error", err, "restart_in", pause)
		} else {
			w.logger.WarnContext(ctx, "shards: a shard returned by itself", "shard", name, "restart_in", pause)
		}
		backoff.Sleep(ctx, pause)
	}
}
