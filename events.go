package watchlock

import (
	"context"
	"sync"

	"github.com/watchlock/watchlock/internal/tasks"
)

const maxQueuedEvents = 4096

// An eventQueue keeps observers off the goroutines that renew and end leases.
type eventQueue struct {
	tasks *tasks.Group

	mu       sync.Mutex
	queued   []queuedEvent
	dropped  int
	draining bool
}

type queuedEvent struct {
	ctx       context.Context
	event     Event
	observers []Observer
}

// push never blocks, so it may be called under a lease's mutex.
func (q *eventQueue) push(e queuedEvent) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.queued) >= maxQueuedEvents {
		q.dropped++
		return
	}
	e.event.Dropped, q.dropped = q.dropped, 0
	q.queued = append(q.queued, e)
	if !q.draining {
		q.draining = true
		q.tasks.Go(q.drain)
	}
}

func (q *eventQueue) drain() {
	for next, ok := q.pop(); ok; next, ok = q.pop() {
		for _, observe := range next.observers {
			observe(next.ctx, next.event)
		}
	}
}

func (q *eventQueue) pop() (next queuedEvent, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.draining = len(q.queued) > 0; q.draining {
		next, q.queued[0], q.queued = q.queued[0], queuedEvent{}, q.queued[1:]
	}
	return next, q.draining
}
