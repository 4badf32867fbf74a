package batch

import (
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// viewLife is how long a hook that the user adds later can go unseen.
const viewLife = 100 * time.Millisecond

// views reuses bounded clones of a client, since making one takes more
// allocations than a request does. Each serves one batch at a time, because
// go-redis holds a client's mutex across a new connection's handshake.
type views struct {
	// strict makes the context's deadline bound a whole pipeline, handshake included.
	strict bool
	free   sync.Pool
}

// A view is a clone of a client, whose reads and writes each take at most timeout.
type view struct {
	client   *redis.Client
	original *redis.Client
	timeout  time.Duration
	made     time.Time
}

func (vs *views) get(client *redis.Client, timeout time.Duration) *view {
	if v, ok := vs.free.Get().(*view); ok && v.original == client && v.timeout == timeout && time.Since(v.made) < viewLife {
		return v
	}
	v := &view{client: client.WithTimeout(timeout), original: client, timeout: timeout, made: time.Now()}
	if vs.strict {
		v.client.Options().ContextTimeoutEnabled = true // the clone has a copy of the options
	}
	return v
}

func (vs *views) put(v *view) { vs.free.Put(v) }
