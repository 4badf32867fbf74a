package watchlock

import (
	"math/rand/v2"
	"time"
)

// A backoff yields pauses that double up to a limit. They are random, so that
// contenders who split a quorum's votes do not do so again.
type backoff struct{ last, limit time.Duration }

func (b *backoff) next() time.Duration {
	b.last = min(max(2*b.last, 5*time.Millisecond), b.limit)
	return b.last/2 + rand.N(b.last/2+1)
}
