package watchlock

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/watchlock/watchlock/internal/claim"
)

// An inbox takes the replies to some requests, one to each, without blocking.
type inbox struct {
	replies chan claim.Reply
	deliver func(claim.Reply)
	awaited int
	pool    *inboxPool
}

// took counts a reply that has been received, and returns it. The inbox is reused
// only after its last, or one that came later would pass for another call's.
func (in *inbox) took(reply claim.Reply) claim.Reply {
	if in.awaited--; in.awaited == 0 {
		in.pool.free.Put(in)
	}
	return reply
}

// An inboxPool is not global, because a channel cannot pass from one
// testing/synctest bubble to another.
type inboxPool struct{ free sync.Pool }

func (p *inboxPool) get(requests int) *inbox {
	in, ok := p.free.Get().(*inbox)
	if !ok || cap(in.replies) < requests {
		replies := make(chan claim.Reply, requests)
		in = &inbox{replies: replies, deliver: func(reply claim.Reply) { replies <- reply }, pool: p}
	}
	in.awaited = requests
	return in
}

const pulseEvery = 50 * time.Millisecond

// A pulse is one timer that all of a Manager's calls share.
type pulse struct{ current atomic.Pointer[beat] }

type beat struct {
	context.Context
	stop context.CancelFunc // never needed, as every beat runs out
}

// next returns a channel that is closed within pulseEvery, or when life ends.
func (p *pulse) next(life context.Context) <-chan struct{} {
	b := p.current.Load()
	if b == nil || b.Err() != nil {
		b = new(beat)
		b.Context, b.stop = context.WithTimeout(life, pulseEvery)
		p.current.Store(b)
	}
	return b.Done()
}
