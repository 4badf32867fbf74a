package watchlock

import (
	"errors"
	"fmt"
	"time"

	"github.com/watchlock/watchlock/internal/batch"
)

// A hold is a lease's possession of one key. The lease's mutex guards it.
type hold struct {
	lease  *Lease
	key    lockKey
	claims []claim // one for each server

	renewed  time.Time   // when the last successful acquire or renewal was sent
	deadline time.Time   // zero until the key is secured
	expiry   *time.Timer // ends the lease at the deadline, whatever the network does
	lastErr  error       // the last failure since renewed

	// position is in the watchdog's heap, counted from 1, or 0 when not there.
	// The watchdog's mutex guards it.
	position int
}

// A claim is what one server may know of a hold's token.
type claim struct {
	asking, renewal *batch.Request // the latest of each, to withdraw it

	granted    bool          // the server said that the token holds the key
	known      bool          // the server may have the token, as holder or waiter
	inFlight   int           // acquires that have yet to complete
	unanswered bool          // an acquire got no reply, and may land at any time
	answered   chan struct{} // tells a waiting clean-up that an acquire completed
}

var errTokenRepeated = errors.New("WithTokenFunc returned a token that holds this lock already; it must never repeat a value")

// ask sends q to every server, and counts the answers in r.
func (h *hold) ask(q question, r *round) {
	h.lease.mu.Lock()
	defer h.lease.mu.Unlock()
	fresh := q.fresh
	for i := range h.claims {
		c := &h.claims[i]
		c.withdrawAcquire()
		request := &batch.Request{Call: q.call, Keys: q.keys, Token: q.token}
		request.Done = func(result batch.Result) {
			got := readAnswer(request.Call, result)
			if fresh && got.flagged && !result.Unseen {
				// The hold is someone else's, so it must not be rolled back.
				got = answer{outcome: failed, err: errTokenRepeated, permanent: true}
			}
			h.lease.mu.Lock()
			c.noteAcquire(request, got, result)
			h.lease.mu.Unlock()
			r.add(got)
		}
		c.asking = request
		c.inFlight++
		h.lease.lock.manager.servers[i].Send(request)
	}
}

func (c *claim) noteAcquire(request *batch.Request, got answer, result batch.Result) {
	if c.asking == request {
		c.asking = nil
	}
	c.inFlight--
	c.granted = c.granted || got.outcome == done || errors.Is(got.err, ErrNotReplicated)
	c.known = c.known || c.granted || got.arrival > 0 || result.Unseen
	c.unanswered = c.unanswered || result.Unanswered
	signal(c.answered)
}

func (c *claim) withdrawAcquire() {
	if c.asking != nil && c.asking.Withdraw() {
		c.asking = nil
		c.inFlight--
	}
}

// signal leaves a token in a channel of capacity one, unless one is there.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// secure records that an acquire or renewal sent at the given time succeeded.
// It returns the cause if the lease has ended, since a late reply revives nothing.
func (h *hold) secure(sent time.Time) error {
	lease, l := h.lease, h.lease.lock
	lease.mu.Lock()
	defer lease.mu.Unlock()
	now := time.Now()
	if err := h.lapse(now); err != nil {
		lease.endLocked(err)
	}
	if lease.ended != nil || !sent.After(h.renewed) {
		return lease.ended
	}
	if len(h.claims) == 1 {
		h.claims[0].granted = true // also when only a message said so
	}
	for i := range h.claims {
		if c := &h.claims[i]; c.renewal != nil && !c.renewal.Queued() {
			c.renewal = nil // or every held lock would keep one alive
		}
	}
	h.renewed, h.lastErr = sent, nil
	h.setDeadline(sent.Add(l.validity()), now)
	if !l.manager.watchdog.schedule(h, sent.Add(l.renewEvery())) {
		lease.endLocked(ErrClosed)
	}
	return lease.ended
}

func (h *hold) setDeadline(deadline, now time.Time) {
	if limit := h.lease.limit; !limit.IsZero() && limit.Before(deadline) {
		deadline = limit
	}
	h.deadline = deadline
	if h.expiry != nil {
		h.expiry.Reset(deadline.Sub(now))
		return
	}
	h.expiry = time.AfterFunc(deadline.Sub(now), func() {
		h.lease.mu.Lock()
		defer h.lease.mu.Unlock()
		h.lease.endIfLapsed(time.Now())
	})
}

// lapse returns why the hold is over by the local clock, if it is.
func (h *hold) lapse(now time.Time) error {
	l := h.lease.lock
	switch {
	case h.deadline.IsZero() || now.Before(h.deadline):
		return nil
	case h.deadline.Equal(h.lease.limit):
		return fmt.Errorf("%w: the maximum hold of %v is over", ErrLost, l.maxHold)
	case l.fixed:
		return fmt.Errorf("%w: the fixed lease of %v ran out", ErrLost, l.ttl)
	}
	return withLastFailure(fmt.Errorf("%w: no renewal succeeded for %v", ErrLost, l.validity()), h.lastErr)
}

// stop ends renewal. The key stays until it is released or expires.
func (h *hold) stop() {
	if h.expiry == nil {
		return
	}
	h.expiry.Stop()
	h.lease.lock.manager.watchdog.forget(h)
	for i := range h.claims {
		if renewal := h.claims[i].renewal; renewal != nil {
			renewal.Withdraw()
		}
	}
}
