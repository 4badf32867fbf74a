package watchlock

import (
	"context"
	"errors"
)

// An RWMutex is held by one writer or by any number of readers. They queue
// together in order of arrival, so neither starves; a reader that takes the lock
// twice can therefore deadlock behind a writer.
//
// The embedded Mutex is the writer's side, and any Mutex on the same key acts as
// a writer. Each reader has a lease of its own. Fences do not order readers.
type RWMutex struct {
	*Mutex
	reader *lock
}

// RWMutex returns a read-write lock on key. The options override the Manager's.
func (m *Manager) RWMutex(key string, opts ...Option) *RWMutex {
	rw := &RWMutex{m.Mutex(key, opts...), m.newLock([]string{key}, opts)}
	rw.reader.share = []string{"size", "0"}
	if m.quorum {
		rw.lock.invalid = errors.New("RWMutex is not supported on a quorum: with no queue, readers would starve writers")
		rw.reader.invalid = rw.lock.invalid
	}
	return rw
}

// RLock waits for the lock as a reader, as [Mutex.Lock] does. End the hold with
// [Lease.Release].
func (rw *RWMutex) RLock(ctx context.Context) (*Lease, error) {
	return rw.reader.acquire(ctx, waiting)
}

// TryRLock is like RLock, but returns [ErrLocked] if a writer holds the lock or
// is queued for it.
func (rw *RWMutex) TryRLock(ctx context.Context) (*Lease, error) {
	return rw.reader.acquire(ctx, trying)
}

// RDo runs fn as a reader, as [Mutex.Do] does.
func (rw *RWMutex) RDo(ctx context.Context, fn func(context.Context) error) error {
	return rw.reader.do(ctx, waiting, fn)
}
