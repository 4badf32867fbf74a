package batch

import (
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// viewLife is how long a hook that the user adds later can go unseen.
const viewLife = 100 * time.Millisecond

// A view keeps the last bounded clone of a client, since a clone costs more
// allocations than a request does.
type view struct {
	// strict makes the context's deadline bound a whole pipeline, handshake included.
	strict bool
	last   atomic.Pointer[clone]
}

type clone struct {
	original, bounded *redis.Client
	timeout           time.Duration
	made              time.Time
}

// of returns client with each read and write bounded by timeout.
func (v *view) of(client *redis.Client, timeout time.Duration) *redis.Client {
	c := v.last.Load()
	if c == nil || c.original != client || c.timeout != timeout || time.Since(c.made) >= viewLife {
		c = &clone{original: client, bounded: client.WithTimeout(timeout), timeout: timeout, made: time.Now()}
		if v.strict {
			c.bounded.Options().ContextTimeoutEnabled = true // the clone has a copy of the options
		}
		v.last.Store(c)
	}
	return c.bounded
}
