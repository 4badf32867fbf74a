package watchlock

import (
	"context"
	"errors"
	"sync"
	"time"
)

// A Lease is one hold of a lock, from its acquisition to its release or loss.
// It is safe for concurrent use.
type Lease struct {
	lock   *lock
	token  string
	fence  int64
	holds  []hold          // one for each key
	parent context.Context // the acquiring one
	ticket *ticket         // set if it comes from Resume
	ctx    context.Context
	cancel context.CancelCauseFunc

	// mu guards the fields below, and those of the holds and their claims.
	// It is never held across I/O.
	mu         sync.Mutex
	acquired   time.Time // zero until every key is held
	keepUntil  time.Time // the end of the minimum hold, if any
	limit      time.Time // the end of the maximum hold, if any
	ended      error     // why ctx has ended, or nil
	released   bool
	cancelWork context.CancelCauseFunc // ends the context that Do gave out
}

type leaseKey struct{}

// FromContext returns the lease behind a context that came from [Lease.Context]
// or was given to the function of a Do method. Of nested leases it returns the
// innermost. The lease may have ended.
func FromContext(ctx context.Context) (*Lease, bool) {
	lease, ok := ctx.Value(leaseKey{}).(*Lease)
	return lease, ok
}

func newLease(ctx context.Context, l *lock, token string) *Lease {
	lease := &Lease{lock: l, token: token, parent: ctx, holds: make([]hold, len(l.keys))}
	lease.ctx, lease.cancel = context.WithCancelCause(context.WithValue(context.WithoutCancel(ctx), leaseKey{}, lease))
	for i, key := range l.keys {
		lease.holds[i] = hold{lease: lease, key: key, claims: make([]claim, len(l.manager.servers))}
	}
	return lease
}

// noLease returns the lease of a lock that is not held.
func noLease(l *lock) *Lease {
	lease := &Lease{lock: l, released: true}
	lease.ctx, lease.cancel = context.WithCancelCause(context.Background())
	lease.end(ErrNotHeld)
	return lease
}

// Context returns a context that ends before anyone else can get the lock. Its
// [context.Cause] is then [ErrLost], or [ErrNotHeld] after a release, or
// [ErrClosed]. It has the values of the acquiring context, but not its
// cancellation.
func (l *Lease) Context() context.Context { return l.ctx }

// Key returns the lock's key: for several keys, the first that was given.
func (l *Lease) Key() string { return l.lock.name }

// Token returns the value that stands for this hold in Redis.
func (l *Lease) Token() string { return l.token }

// Fence returns the fencing number, or 0 without [WithFencing].
func (l *Lease) Fence() int64 { return l.fence }

// Deadline returns the time at which Context ends unless a renewal succeeds.
func (l *Lease) Deadline() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	var earliest time.Time
	for i := range l.holds {
		if deadline := l.holds[i].deadline; i == 0 || deadline.Before(earliest) {
			earliest = deadline
		}
	}
	return earliest
}

// begin makes a lease whose keys are all secured into a hold.
func (l *Lease) begin(asked time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	l.endIfLapsed(now)
	if l.ended != nil {
		return l.ended
	}
	l.acquired = now
	minHold := l.lock.minHold
	if l.ticket != nil {
		minHold = l.ticket.minHold
	}
	if minHold > 0 {
		l.keepUntil = now.Add(minHold)
	}
	if l.lock.maxHold > 0 {
		l.limit = now.Add(l.lock.maxHold)
		for i := range l.holds {
			l.holds[i].setDeadline(l.holds[i].deadline, now)
		}
	}
	l.emit(EventAcquired, asked, nil)
	return nil
}

// lapse returns why the lease is over by the local clock, if it is. The timers
// cannot be asked, as they may be running late. It needs l.mu.
func (l *Lease) lapse(now time.Time) error {
	for i := range l.holds {
		if err := l.holds[i].lapse(now); err != nil {
			return err
		}
	}
	return nil
}

// endIfLapsed needs l.mu.
func (l *Lease) endIfLapsed(now time.Time) {
	if err := l.lapse(now); err != nil {
		l.endLocked(err)
	}
}

func (l *Lease) end(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLocked(cause)
}

// endLocked tells the holder and stops renewal. The first cause stands.
func (l *Lease) endLocked(cause error) {
	if l.ended != nil {
		return
	}
	l.ended = cause
	named := l.lock.wrap(cause)
	if l.cancelWork != nil {
		l.cancelWork(named)
	}
	l.cancel(named)
	for i := range l.holds {
		l.holds[i].stop()
	}
	if !l.acquired.IsZero() && errors.Is(cause, ErrLost) {
		l.emit(EventLost, l.acquired, named)
	}
}

func (l *Lease) endedBy() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ended
}

func (l *Lease) emit(kind EventKind, since time.Time, err error) {
	l.lock.emit(l.parent, Event{Kind: kind, Token: l.token, Err: err}, since)
}
