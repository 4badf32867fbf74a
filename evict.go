package watchlock

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

var errNoSuchHolder = fmt.Errorf("%w by that token", ErrNotHeld)

// Release frees key at once if token holds it, and hands it to the next waiter.
// Otherwise it returns [ErrNotHeld]. It works from any process, and ignores a
// minimum hold.
//
// It is for a holder that is known to be dead or done. A live one would go on
// until its next renewal, alongside the next holder; use [Manager.Revoke] for that.
func (m *Manager) Release(ctx context.Context, key, token string) error {
	lease, err := m.leaseOf(ctx, key, token)
	if err != nil {
		return err
	}
	switch err = lease.releaseKeys(ctx.Done()); {
	case errors.Is(err, errRevoked):
		err = nil
	case errors.Is(err, ErrLost):
		err = errNoSuchHolder
	case err != nil && ctx.Err() != nil:
		err = withLastFailure(contextError(ctx), lease.lastFailure())
	}
	return lease.lock.wrap(err)
}

// Revoke evicts the holder of key that has token, without ever making two. That
// holder's next renewal fails with [ErrLost], and the key frees only when it
// unlocks or its TTL runs out. If token does not hold key, Revoke returns
// [ErrNotHeld]. Revoking twice is no error.
func (m *Manager) Revoke(ctx context.Context, key, token string) error {
	lease, err := m.leaseOf(ctx, key, strings.TrimPrefix(token, revokedPrefix))
	if err != nil {
		return err
	}
	return lease.lock.wrap(lease.swap(ctx, revokedPrefix+lease.token, keepExpiry, errNoSuchHolder))
}

// leaseOf stands in for the lease of someone else's token. It is never renewed.
func (m *Manager) leaseOf(ctx context.Context, key, token string) (*Lease, error) {
	l := m.newLock([]string{key}, nil)
	if err := l.check(ctx); err != nil {
		return nil, l.wrap(err)
	}
	if token == "" {
		return nil, l.wrap(errors.New("the token is empty"))
	}
	lease := newLease(ctx, l, token)
	for i := range m.servers {
		lease.holds[0].claims[i].known = true
	}
	return lease, nil
}
