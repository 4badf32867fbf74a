package watchlockgocron

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/go-co-op/gocron/v2"

	"github.com/watchlock/watchlock"
)

// A Locker is a [gocron.Locker] that takes a mutex for each run of a job. It is safe
// for concurrent use.
//
// gocron takes any error of a Locker for a skip, and drops that of an unlock. So
// all but [watchlock.ErrLocked] also go to [slog.Default].
type Locker struct {
	locks  *watchlock.Manager
	prefix string
	opts   []watchlock.Option

	mu sync.Mutex
	// running has each job from Lock to Unlock, even after a loss, so that a
	// task never finds the lease of a later run.
	running map[string]*watchlock.Mutex
}

// NewLocker returns a Locker whose key for a job is prefix followed by the job's name.
//
// The key stays taken for minHold after a run began, so that a scheduler whose clock is
// behind does not repeat it. Make that longer than the spread of the schedulers'
// clocks, and shorter than the job's period less that spread.
func NewLocker(locks *watchlock.Manager, prefix string, minHold time.Duration, opts ...watchlock.Option) (*Locker, error) {
	switch {
	case locks == nil:
		return nil, errNilManager
	case minHold < time.Millisecond:
		return nil, fmt.Errorf("watchlockgocron: minHold is %v, and the least is 1ms; without it every scheduler could run a short job", minHold)
	}
	opts = append(slices.Clip(opts), watchlock.WithMinHold(minHold))
	return &Locker{locks: locks, prefix: prefix, opts: opts, running: map[string]*watchlock.Mutex{}}, nil
}

// Lock takes the job's mutex if it is free, and otherwise returns [watchlock.ErrLocked].
func (l *Locker) Lock(ctx context.Context, name string) (gocron.Lock, error) {
	mutex := l.locks.Mutex(l.prefix+name, l.opts...)
	if !l.enter(name, mutex) {
		return nil, fmt.Errorf("watchlockgocron: the job %q is still running here: %w", name, watchlock.ErrLocked)
	}
	if err := mutex.TryLock(ctx); err != nil {
		l.leave(name)
		if !errors.Is(err, watchlock.ErrLocked) && ctx.Err() == nil {
			slog.ErrorContext(ctx, "watchlock could not lock a gocron job", "job", name, "error", err)
		}
		return nil, err
	}
	return &run{locker: l, name: name, lease: mutex.Lease()}, nil
}

// Guard returns task in a form for [gocron.NewTask], for the job with the given
// [gocron.WithName]. The task's context comes from the run's lease, as
// [watchlock.FromContext] shows, and ends with that lease or with the job.
// Unless this Locker holds the job's lock, task is not called.
func (l *Locker) Guard(name string, task func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		l.mu.Lock()
		mutex := l.running[name]
		l.mu.Unlock()
		if mutex == nil {
			return fmt.Errorf("watchlockgocron: %w: the job needs gocron.WithName(%q), and this Locker", watchlock.ErrNotHeld, name)
		}
		return runUnder(mutex.Lease().Context(), ctx, task)
	}
}

func (l *Locker) enter(name string, mutex *watchlock.Mutex) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.running[name] != nil {
		return false
	}
	l.running[name] = mutex
	return true
}

func (l *Locker) leave(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.running, name)
}

// A run is the [gocron.Lock] of one run of a job.
type run struct {
	locker *Locker
	name   string
	lease  *watchlock.Lease
	left   sync.Once // a second Unlock must not end a later run's entry
}

func (r *run) Unlock(ctx context.Context) error {
	defer r.left.Do(func() { r.locker.leave(r.name) })
	err := r.lease.Release(ctx)
	if err != nil {
		slog.ErrorContext(ctx, "watchlock could not cleanly unlock a gocron job", "job", r.name, "error", err)
	}
	return err
}
