package watchlock

import (
	"sync"
	"time"

	"github.com/watchlock/watchlock/internal/claim"
)

// The pools reuse what each call waits with. They are not global, because a timer
// or a channel cannot pass from one testing/synctest bubble to another.
type (
	timerPool struct{ pool sync.Pool }
	inboxPool struct{ pool sync.Pool }
)

func (p *timerPool) get(d time.Duration) *time.Timer {
	timer, ok := p.pool.Get().(*time.Timer)
	if !ok {
		return time.NewTimer(d)
	}
	timer.Reset(d)
	return timer
}

func (p *timerPool) put(timer *time.Timer) {
	timer.Stop()
	p.pool.Put(timer)
}

// An inbox takes the replies to some requests, one to each, without blocking.
type inbox struct {
	replies chan claim.Reply
	deliver func(claim.Reply)
}

func (p *inboxPool) get(requests int) *inbox {
	if in, ok := p.pool.Get().(*inbox); ok && cap(in.replies) >= requests {
		return in
	}
	replies := make(chan claim.Reply, requests)
	return &inbox{replies, func(reply claim.Reply) { replies <- reply }}
}

// put is only for an inbox whose every reply has been received. One that came
// later would pass for the reply to another call.
func (p *inboxPool) put(in *inbox) { p.pool.Put(in) }
