package watchlock

import (
	"context"
	"errors"
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
)

var errNilFunc = errors.New("the function to run is nil")

func (l *lock) do(ctx context.Context, wait bool, fn func(context.Context) error) error {
	if fn == nil {
		return l.wrap(errNilFunc)
	}
	lease, err := l.acquire(ctx, wait)
	if err != nil {
		return err
	}
	_, err = lease.run(ctx, fn)
	return err
}

// run calls fn under the lease and then releases it. It reports whether the
// lease was lost while fn ran.
func (l *Lease) run(ctx context.Context, fn func(context.Context) error) (interrupted bool, err error) {
	work, cancel := context.WithCancelCause(context.WithValue(ctx, leaseKey{}, l))
	l.mu.Lock()
	l.cancelWork = cancel
	if l.ended != nil {
		cancel(l.lock.wrap(l.ended))
	}
	l.mu.Unlock()

	defer func() {
		ended := l.endedBy()
		interrupted = errors.Is(ended, ErrLost)
		switch releaseErr := l.Release(ctx); {
		case releaseErr == nil || errors.Is(ended, errDetached):
		case interrupted && errors.Is(err, ended): // fn returned the cause itself
		case interrupted:
			err = errors.Join(err, l.lock.wrap(ended))
		default:
			err = errors.Join(err, releaseErr)
		}
	}()
	return false, fn(work)
}

// Lead runs fn while it holds the lock, for a leader among replicas. When the
// lease is lost it waits for fn to return, drops that result, and contends again.
// It also outlasts any outage of Redis.
//
// Lead returns as Do does when fn returns by itself, when ctx ends, when the
// Manager is closed, or on an error that will not pass.
func (mu *Mutex) Lead(ctx context.Context, fn func(context.Context) error) error {
	l := mu.lock
	if fn == nil {
		return l.wrap(errNilFunc)
	}
	for pause := (backoff.Backoff{Limit: l.poll}); ; {
		lease, err := l.acquire(ctx, waiting)
		if err == nil {
			if interrupted, err := lease.run(ctx, fn); !interrupted || ctx.Err() != nil {
				return err
			}
			pause.Reset()
		} else if !errors.As(err, new(outageError)) && !errors.Is(err, ErrNotReplicated) {
			return err
		}
		select {
		case <-time.After(pause.Next()):
		case <-ctx.Done():
			return l.wrap(withLastFailure(contextError(ctx), err))
		case <-l.manager.life.Done():
			return l.wrap(ErrClosed)
		}
	}
}
