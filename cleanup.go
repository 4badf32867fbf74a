package watchlock

import (
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
	"github.com/watchlock/watchlock/internal/batch"
)

// closingRetries is how long a clean-up that keeps failing may delay Close.
const closingRetries = time.Second

// A cleanup sends a release to one server until the token is surely gone from
// it, or would have lapsed anyway. It is one of the Manager's tasks until then,
// and passes from goroutine to goroutine, used by one at a time.
type cleanup struct {
	hold   *hold
	server int
	round  *round // who awaits the answer; nil once they have it
	began  time.Time
	pause  backoff.Backoff

	unseen    bool // an earlier release may have taken effect
	overtaken bool // an acquire was in flight as the last release left
	doubt     bool // an unanswered acquire may still land
	closing   bool // the Manager has been seen to be closed
}

func (c *cleanup) send() {
	lease, l := c.hold.lease, c.hold.lease.lock
	lease.mu.Lock()
	claim := &c.hold.claims[c.server]
	c.overtaken, c.doubt = claim.inFlight > 0, claim.unanswered
	if c.overtaken && claim.answered == nil {
		claim.answered = make(chan struct{}, 1)
	}
	request := c.hold.undo()
	lease.mu.Unlock()

	request.Done = func(result batch.Result) { c.note(readAnswer(request.Call, result), result.Unseen) }
	l.manager.servers[c.server].Send(request)
}

// undo returns the request that takes the token off the key. It needs the lease's mutex.
func (h *hold) undo() *batch.Request {
	lease, l := h.lease, h.lease.lock
	if lease.ticket != nil && lease.acquired.IsZero() {
		// A failed Resume puts the marker back, so that the ticket stays good.
		call := l.acquireCall(keepExpiry, "from", lease.token)
		call.Replicas = 0
		return &batch.Request{Call: call, Keys: h.key.alone(), Token: lease.ticket.marker()}
	}
	call := l.plainRelease
	if !lease.keepUntil.IsZero() {
		if keep := time.Until(lease.keepUntil); keep > 0 {
			call = l.releaseCall("keep", milliseconds(keep))
		}
	}
	return &batch.Request{Call: call, Keys: h.key.withQueue(), Token: lease.token}
}

func (c *cleanup) note(got answer, unseen bool) {
	lease := c.hold.lease
	c.unseen = c.unseen || unseen
	if got.outcome == refused && c.unseen {
		got.outcome = done // the earlier release is why the token is gone
	}
	if got.outcome == failed {
		lease.mu.Lock()
		c.hold.lastErr = got.err
		lease.mu.Unlock()
	}

	again := c.worthRepeating(got)
	if got.outcome != failed || !again {
		c.report(got)
	}
	if again {
		go c.repeat()
	} else {
		lease.lock.manager.tasks.Done()
	}
}

func (c *cleanup) worthRepeating(got answer) bool {
	l, elapsed := c.hold.lease.lock, time.Since(c.began)
	switch {
	case got.permanent:
		return false
	case got.outcome == failed && c.closing:
		return elapsed < closingRetries
	case got.outcome == failed:
		return elapsed < max(l.ttl, l.patience())
	default:
		return c.overtaken && elapsed < max(l.ttl, l.patience()) || c.doubt && !c.closing && elapsed < l.ttl
	}
}

// repeat sends again after a pause, which an acquire's answer or Close cuts short.
func (c *cleanup) repeat() {
	lease := c.hold.lease
	lease.mu.Lock()
	answered := c.hold.claims[c.server].answered
	lease.mu.Unlock()
	var closed <-chan struct{}
	if !c.closing {
		closed = lease.lock.manager.life.Done()
	}
	select {
	case <-time.After(c.pause.Next()):
	case <-answered:
	case <-closed:
		c.closing = true
	}
	c.send()
}

func (c *cleanup) report(got answer) {
	if c.round != nil {
		c.round.add(got)
		c.round = nil
	}
}
