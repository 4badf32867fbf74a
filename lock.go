package watchlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/watchlock/watchlock/internal/keyname"
)

// A lock is what every kind has in common: which keys to take, and how.
type lock struct {
	*settings
	manager *Manager
	keys    []lockKey // sorted, so that overlapping sets cannot deadlock
	name    string    // the first key that the caller gave
	share   []string  // the options that make acquire.lua share the lock; nil if exclusive
	invalid error     // why this lock can never be taken

	// An exclusive lock admits one goroutine at a time from Lock to Unlock.
	gate    chan struct{} // full while one is in
	current atomic.Pointer[Lease]
}

// A lockKey is the KEYS of acquire.lua: the key, its queue, and its fence if any.
type lockKey []string

func (k lockKey) alone() []string     { return k[:1] }
func (k lockKey) withQueue() []string { return k[:min(2, len(k))] }

func (m *Manager) newLock(keys []string, opts []Option) *lock {
	l := &lock{settings: m.defaults, manager: m}
	if len(opts) > 0 {
		l.settings = m.newSettings(m.defaults.options, opts)
	}
	l.invalid = l.err
	if len(keys) == 0 {
		l.invalid = errors.New("no keys were given")
		return l
	}
	l.name = keys[0]
	sorted := slices.Clone(keys)
	slices.Sort(sorted)
	for _, key := range slices.Compact(sorted) {
		switch {
		case key == "":
			l.invalid = errors.New("the key is empty")
		case m.quorum:
			l.keys = append(l.keys, lockKey{key})
		case l.fencing:
			l.keys = append(l.keys, lockKey{key, keyname.Queue(key), keyname.Fence(key)})
		default:
			l.keys = append(l.keys, lockKey{key, keyname.Queue(key)})
		}
	}
	return l
}

func (l *lock) wrap(err error) error {
	if err == nil {
		return nil
	}
	return &keyError{l.name, err}
}

// check reports what stops a call before any I/O.
func (l *lock) check(ctx context.Context) error {
	switch {
	case l.invalid != nil:
		return l.invalid
	case ctx == nil:
		return errors.New("the context is nil")
	case ctx.Err() != nil:
		return contextError(ctx)
	case l.manager.closed():
		return ErrClosed
	}
	return nil
}

// checkNesting refuses a wait for a hold that the caller itself runs under.
func (l *lock) checkNesting(ctx context.Context) error {
	for outer, ok := FromContext(ctx); ok; outer, ok = FromContext(outer.parent) {
		bothShared := l.share != nil && outer.lock.share != nil
		if outer.lock.manager != l.manager || bothShared || outer.ctx.Err() != nil {
			continue
		}
		for _, key := range l.keys {
			if slices.ContainsFunc(outer.lock.keys, func(held lockKey) bool { return held[0] == key[0] }) {
				return fmt.Errorf("%w: the context comes from a live lease on %q, and locks are not reentrant", ErrLocked, key[0])
			}
		}
	}
	return nil
}

// leave lets the next goroutine through the gate.
func (l *lock) leave() {
	if l.gate != nil {
		<-l.gate
	}
}
