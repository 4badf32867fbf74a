package watchlockotel

import (
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
)

// An Option configures [NewObserver].
type Option func(*options)

type options struct {
	meters   metric.MeterProvider
	tracers  trace.TracerProvider
	lockName func(key string) string
}

// WithMeterProvider sets where metrics go. Nil, the default, means the global provider.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(o *options) { o.meters = provider }
}

// WithTracerProvider sets where spans go. Nil, the default, means the global provider.
func WithTracerProvider(provider trace.TracerProvider) Option {
	return func(o *options) { o.tracers = provider }
}

// WithLockName names the locks that have no [watchlock.WithName]: their attribute
// watchlock.name is name(key), unless that is empty. Each name makes its own time
// series, so return only a few: "user" for "user:42". Managers that share the
// observer may call name concurrently.
func WithLockName(name func(key string) string) Option {
	return func(o *options) { o.lockName = name }
}
