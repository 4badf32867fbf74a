package watchlockgocron

import (
	"context"
	"errors"

	"github.com/watchlock/watchlock"
)

var (
	errNilManager = errors.New("watchlockgocron: the Manager is nil")
	errNilTask    = errors.New("watchlockgocron: the task is nil")
)

// runUnder runs task with a context that comes from a lease's, and also ends with the job's.
// Like Mutex.Do, it reports a loss even if task returns nil.
func runUnder(lease, job context.Context, task func(context.Context) error) error {
	switch {
	case task == nil:
		return errNilTask
	case lease.Err() != nil:
		return context.Cause(lease)
	}
	ctx, cancel := context.WithCancelCause(lease)
	defer cancel(nil)
	defer context.AfterFunc(job, func() { cancel(context.Cause(job)) })()
	err := task(ctx)
	if cause := context.Cause(lease); errors.Is(cause, watchlock.ErrLost) && !errors.Is(err, cause) {
		return errors.Join(err, cause)
	}
	return err
}
