package watchlock

import (
	"sync"
	"time"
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

// An inbox takes the answers of some rounds, one from each, without blocking.
type inbox struct {
	answers chan answer
	deliver func(answer)
}

func (p *inboxPool) get(rounds int) *inbox {
	if in, ok := p.pool.Get().(*inbox); ok && cap(in.answers) >= rounds {
		return in
	}
	answers := make(chan answer, rounds)
	return &inbox{answers, func(got answer) { answers <- got }}
}

// put is only for an inbox whose every answer has been received. One that came
// later would pass for the answer to another call.
func (p *inboxPool) put(in *inbox) { p.pool.Put(in) }
