package watchlock

import (
	"sync"
	"time"
)

// A timerPool reuses the timers that bound each call. It is not global, because
// a timer cannot pass from one testing/synctest bubble to another.
type timerPool struct{ pool sync.Pool }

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
