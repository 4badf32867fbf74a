package watchlock

import (
	"context"
)

// A Mutex is an exclusive lock on one key, or on several. Get one from a [Manager].
//
// It is also a local lock: it admits one goroutine from Lock to Unlock, even if
// the lease is lost in between, so a late Unlock never frees another goroutine's
// hold. It is safe to share, reuse and embed.
type Mutex struct{ lock *lock }

// Mutex returns a mutex on key, which may hold any bytes but not be empty.
// The options override the Manager's.
func (m *Manager) Mutex(key string, opts ...Option) *Mutex {
	return m.MultiMutex([]string{key}, opts...)
}

// MultiMutex returns a mutex that holds all of keys under one lease, or none.
// Losing one key loses the lease, and its fence is the largest of theirs.
//
// The keys may come in any order, repeat, and lie in different cluster slots.
// They are taken in sorted order, so Lock cannot deadlock with another; it keeps
// the earlier ones while it waits for the later.
func (m *Manager) MultiMutex(keys []string, opts ...Option) *Mutex {
	l := m.newLock(keys, opts)
	l.gate = make(chan struct{}, 1)
	return &Mutex{l}
}

// Lock waits its turn for the lock. ctx bounds the wait, never the hold: the lock
// is renewed until Unlock.
//
// Lock rides out connection errors and failovers until they have lasted one TTL,
// and then returns the cause. Errors that will not pass, such as a wrong password,
// return at once. After any error nothing is held.
func (mu *Mutex) Lock(ctx context.Context) error {
	_, err := mu.lock.acquire(ctx, waiting)
	return err
}

// TryLock takes the lock if it is free and nobody is queued for it, and otherwise
// returns [ErrLocked]. It resends after a broken connection, but returns within
// five seconds for each key.
func (mu *Mutex) TryLock(ctx context.Context) error {
	_, err := mu.lock.acquire(ctx, trying)
	return err
}

// Unlock ends the lease and releases the lock, even if ctx has ended. It returns
// [ErrLost] if the hold did not last until the call, and [ErrNotHeld] if there
// was none.
//
// If Redis does not answer within five seconds, Unlock returns the cause and the
// release goes on in the background. Whatever the result, the Mutex is unlocked.
func (mu *Mutex) Unlock(ctx context.Context) error {
	return mu.Lease().Release(ctx)
}

// Lease returns the current hold's lease. It is never nil: with no hold it is an
// ended lease whose cause is [ErrNotHeld].
func (mu *Mutex) Lease() *Lease {
	if lease := mu.lock.current.Load(); lease != nil {
		return lease
	}
	return noLease(mu.lock)
}

// Do calls Lock, runs fn, and unlocks when fn returns or panics. The lock is
// renewed until then, even after ctx has ended.
//
// fn's context ends when ctx or the lease does. Do returns fn's error joined with
// Unlock's, so a loss shows as [ErrLost] even if fn returned nil.
func (mu *Mutex) Do(ctx context.Context, fn func(context.Context) error) error {
	return mu.lock.do(ctx, waiting, fn)
}

// TryDo is like Do, but calls TryLock. With [WithMinHold], it makes a job that
// many replicas start at about the same time run once.
func (mu *Mutex) TryDo(ctx context.Context, fn func(context.Context) error) error {
	return mu.lock.do(ctx, trying, fn)
}
