// Package backoff spaces out repeated tries.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

const first = 5 * time.Millisecond

// Random returns a duration from 0 up to, but not including, limit. It is the
// library's only source of chance in timing, and a variable so that the
// simulator can make runs repeatable.
var Random = rand.N[time.Duration]

// A Backoff yields pauses that double up to Limit. They are random, so that
// clients that collided once do not do so again.
type Backoff struct {
	Limit time.Duration
	last  time.Duration
}

// Next returns the next pause.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, first), b.Limit)
	return b.last/2 + Random(b.last/2+1)
}

// Reset makes the next pause as short as the first.
func (b *Backoff) Reset() { b.last = 0 }

// Sleep waits for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
