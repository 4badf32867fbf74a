package jobs

import (
	"log/slog"
	"time"

	"github.com/watchlock/watchlock"
)

// An Option configures [Every].
type Option func(*options)

type options struct {
	lock   []watchlock.Option
	logger *slog.Logger
	offset time.Duration
}

// WithLockOptions adds options for the job's mutex, such as its TTL.
func WithLockOptions(opts ...watchlock.Option) Option {
	return func(o *options) { o.lock = append(o.lock, opts...) }
}

// WithLogger sets where failed runs, dropped ticks and trouble with Redis are
// reported. The default, also for nil, is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(o *options) { o.logger = logger }
}

// WithOffset moves every tick later by d, from zero to less than the period. With a
// period of 24 hours, an offset of 3 hours gives a tick at 03:00 UTC.
func WithOffset(d time.Duration) Option {
	return func(o *options) { o.offset = d }
}
