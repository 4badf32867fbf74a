package watchlockotel_test

import (
	"context"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
)

// occupied returns telemetry whose key "k" is held by someone unobserved.
func occupied(t *testing.T) *telemetry {
	m := observe(t)
	m.must(m.Client.Set(t.Context(), "k", "rival", time.Hour).Err())
	return m
}

func TestBusyTryLockIsNoError(t *testing.T) {
	m := occupied(t)
	_ = m.Mutex("k").TryLock(t.Context()) // the outcome tells
	m.expectCounts(map[string]int64{"watchlock.acquire.duration{watchlock.outcome=busy}": 1})
	m.expectSpans("watchlock.acquire{watchlock.key=k,watchlock.outcome=busy} Unset")
}

func TestCanceledWaitIsCountedAndNoError(t *testing.T) {
	m := occupied(t)
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	_ = m.Mutex("k", on(watchlock.EventWaiting, cancel)).Lock(ctx)
	m.expectCounts(map[string]int64{"watchlock.waits{}": 1, "watchlock.acquire.duration{watchlock.outcome=canceled}": 1})
	m.expectSpans("watchlock.acquire{watchlock.key=k,watchlock.outcome=canceled} Unset")
}

func TestWaitPastItsDeadlineIsAnError(t *testing.T) {
	m := occupied(t)
	// The deadline passes only once the call is under way, however slow the machine.
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	_ = m.Mutex("k", on(watchlock.EventWaiting, cancel)).Lock(expiring{ctx})
	m.expectSpans("watchlock.acquire{watchlock.key=k,watchlock.outcome=timeout} Error")
}

// expiring turns its context's cancellation into a passed deadline.
type expiring struct{ context.Context }

func (expiring) Value(any) any { return nil } // hides the cause

func (e expiring) Err() error {
	if e.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func TestRedisFailureIsAnError(t *testing.T) {
	m := observe(t)
	mu := m.Mutex("k")
	m.must(mu.Lock(t.Context()))
	m.must(m.Client.Close())
	_ = mu.Unlock(t.Context())
	_ = mu.TryLock(t.Context())
	m.expectSpans(
		"watchlock.acquire{watchlock.key=k,watchlock.outcome=acquired} Unset",
		"watchlock.hold{watchlock.key=k,watchlock.outcome=error} Error",
		"watchlock.acquire{watchlock.key=k,watchlock.outcome=error} Error")
}
