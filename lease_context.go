package watchlock

import (
	"context"
	"time"
)

type leaseKey struct{}

// leaseValues is the acquiring context without its cancellation, and with the lease.
// Unlike the context package's wrappers it takes no memory, which counts with many locks.
type leaseValues struct{ lease *Lease }

func (leaseValues) Deadline() (time.Time, bool) { return time.Time{}, false }
func (leaseValues) Done() <-chan struct{}       { return nil }
func (leaseValues) Err() error                  { return nil }

func (v leaseValues) Value(key any) any {
	if key == (leaseKey{}) {
		return v.lease
	}
	return v.lease.parent.Value(key)
}

// FromContext returns the lease behind a context that came from [Lease.Context]
// or was given to the function of a Do method. Of nested leases it returns the
// innermost. The lease may have ended.
func FromContext(ctx context.Context) (*Lease, bool) {
	lease, ok := ctx.Value(leaseKey{}).(*Lease)
	return lease, ok
}

// Holding reports whether ctx comes from a live lease on key, at any depth.
func Holding(ctx context.Context, key string) bool {
	for lease, ok := FromContext(ctx); ok; lease, ok = FromContext(lease.parent) {
		if lease.lock.has(key) && lease.currentPhase() == held {
			return true
		}
	}
	return false
}

// Progress tells every lease that ctx comes from that its work is getting on; see
// [WithProgressTimeout]. It does no I/O and allocates nothing.
func Progress(ctx context.Context) {
	for lease, ok := FromContext(ctx); ok; lease, ok = FromContext(lease.parent) {
		if lease.lock.stallAfter > 0 {
			lease.progress()
		}
	}
}
