package watchlock

import (
	"context"
	"errors"
	"fmt"

	"github.com/watchlock/watchlock/internal/claim"
)

// Errors come wrapped with the key and the cause; test for them with [errors.Is].
var (
	// ErrLocked means that the lock is held, or that others are queued for it.
	ErrLocked = errors.New("already locked")
	// ErrNotHeld means that there is no such hold: it never began, or was given up.
	ErrNotHeld = errors.New("lock not held")
	// ErrLost means that a hold ended before its holder gave it up.
	ErrLost = errors.New("lock lost")
	// ErrClosed means that the Manager has been closed.
	ErrClosed = errors.New("manager closed")
	// ErrNotReplicated means that fewer replicas acknowledged than [WithReplicas] asks for.
	ErrNotReplicated = claim.ErrNotReplicated
	// ErrUnavailable means that Redis gave no usable answer, for a reason that may
	// pass. It also comes with the error of a context that ended during an outage.
	ErrUnavailable = errors.New("no usable answer from Redis")
	// ErrReentrant means that the call's context comes from a lease that it would
	// have to wait for. It matches [ErrLocked].
	ErrReentrant = fmt.Errorf("%w by the caller, and locks are not reentrant", ErrLocked)
	// ErrSizeMismatch means that the key's holders name another size for the
	// semaphore, or are readers. See [WithResizing].
	ErrSizeMismatch = claim.ErrSizeMismatch
	// ErrStalled comes with [ErrLost] when work did not call [Progress] in time.
	ErrStalled = errors.New("the work reported no progress")
)

var (
	errTaken    = fmt.Errorf("%w: the key was deleted, revoked or taken over", ErrLost)
	errRevoked  = fmt.Errorf("%w: the hold was revoked", ErrLost)
	errDetached = fmt.Errorf("%w: it was detached", ErrNotHeld)
)

// An outageError is a failure that may pass, but did not within the call that met
// it. It matches ErrUnavailable, and keeps its own text.
type outageError struct{ error }

func (e outageError) Unwrap() error      { return e.error }
func (outageError) Is(target error) bool { return target == ErrUnavailable }

// asOutage makes the error of a request match ErrUnavailable, unless it will not pass.
func asOutage(err error) error {
	if claim.FailureOf(err) == claim.Permanent {
		return err
	}
	return outageError{err}
}

// A keyError names the lock that an error is about. It formats only on demand,
// because every Unlock makes one as the cause that ends its lease.
type keyError struct {
	key string
	err error
}

func (e *keyError) Error() string { return fmt.Sprintf("watchlock %.1024q: %v", e.key, e.err) }
func (e *keyError) Unwrap() error { return e.err }

// withKey names key in err, unless err is nil.
func withKey(key string, err error) error {
	if err == nil {
		return nil
	}
	return &keyError{key, err}
}

// contextError matches both the error of an ended context and its cause.
func contextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if errors.Is(cause, err) {
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}

// withLastFailure adds to err what went wrong before it, if anything did.
func withLastFailure(err, last error) error {
	if last == nil {
		return err
	}
	return fmt.Errorf("%w (last failure: %w)", err, last)
}
