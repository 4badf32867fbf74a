package jobs

import (
	"context"
	"log/slog"
	"time"

	"github.com/watchlock/watchlock"
)

// Once returns nil when the job at key has succeeded: in this call, or in any process
// within the last keep. ran reports whether this call ran fn, with whatever result.
//
// While the job runs elsewhere, Once waits. If that run fails or its process dies, the
// next waiter runs fn. A call whose own run fails returns that error, and does not try
// again. So does one whose success could not be recorded, as when its lease was lost.
//
// fn runs as under [watchlock.Mutex.Do], on the mutex at key with the given options.
// A failure to unlock after a success is no error, and goes to [slog.Default].
func Once(ctx context.Context, locks *watchlock.Manager, key string, keep time.Duration,
	fn func(context.Context) error, opts ...watchlock.Option,
) (ran bool, err error) {
	if err = checkDuration("keep", keep); fn == nil {
		err = errNilFunc
	}
	j, err := newJob(ctx, locks, key, "jobs.once", opts, err)
	if err != nil {
		return false, err
	}
	succeeded := false
	err = j.mutex.Do(ctx, func(ctx context.Context) error {
		record, err := j.read(ctx)
		if err == nil && record == "" {
			ran = true
			if err = fn(ctx); err == nil {
				err = j.write(ctx, time.Now(), keep)
			}
		}
		succeeded = err == nil
		return err
	})
	if succeeded && err != nil {
		slog.WarnContext(ctx, "watchlock job succeeded, but its lock did not end cleanly", "key", key, "error", err)
		return ran, nil
	}
	return ran, err
}
