package watchlock

import (
	"container/heap"
	"slices"
	"sync"
	"time"

	"github.com/watchlock/watchlock/internal/batch"
)

// A watchdog renews all of a Manager's holds from one timer. It never waits for
// a reply, and has no part in ending a lease on time: each hold's own timer does that.
type watchdog struct {
	mu     sync.Mutex // taken after a lease's, never before
	holds  holdHeap   // every live hold, so that Close finds them
	timer  *time.Timer
	wakeAt time.Time // zero while the timer is not set
	closed bool
}

// schedule sets when h is next renewed. It reports false after close.
func (w *watchdog) schedule(h *hold, due time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return false
	}
	if h.position == 0 {
		w.holds.Push(h)
	}
	w.holds[h.position-1].due = due
	heap.Fix(&w.holds, h.position-1)
	w.wakeBy(due)
	return true
}

func (w *watchdog) forget(h *hold) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if h.position > 0 {
		heap.Remove(&w.holds, h.position-1)
	}
}

// close stops renewal for good.
func (w *watchdog) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	if w.timer != nil {
		w.timer.Stop()
	}
}

func (w *watchdog) live() []dueHold {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.holds)
}

// wakeBy needs w.mu.
func (w *watchdog) wakeBy(due time.Time) {
	if !w.wakeAt.IsZero() && !due.Before(w.wakeAt) {
		return
	}
	w.wakeAt = due
	if w.timer == nil {
		w.timer = time.AfterFunc(time.Until(due), w.renewDue)
	} else {
		w.timer.Reset(time.Until(due))
	}
}

func (w *watchdog) renewDue() {
	for h := w.nextDue(); h != nil; h = w.nextDue() {
		h.renew()
	}
}

// nextDue returns a hold to renew, or sets the timer and returns nil. Holds that
// are nearly due go early, to share a batch. Each is scheduled for a retry,
// which success then postpones.
func (w *watchdog) nextDue() *hold {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed || len(w.holds) == 0 {
		w.wakeAt = time.Time{}
		return nil
	}
	h, due, now := w.holds[0].hold, w.holds[0].due, time.Now()
	retry := h.lease.lock.renewAgainAfter()
	if due.Sub(now) > retry/4 {
		w.wakeAt = time.Time{}
		w.wakeBy(due)
		return nil
	}
	w.holds[0].due = now.Add(retry)
	heap.Fix(&w.holds, 0)
	return h
}

func (h *hold) renew() {
	lease, l := h.lease, h.lease.lock
	lease.mu.Lock()
	defer lease.mu.Unlock()
	if lease.ended != nil {
		return
	}
	// Even a fixed lease renews its first keys while it waits for the others.
	if l.fixed && !lease.acquired.IsZero() {
		l.manager.watchdog.schedule(h, time.Now().Add(maxDuration))
		return
	}

	r := newRound(len(h.claims), lingerForAll, h.noteRenewal)
	for i := range h.claims {
		c := &h.claims[i]
		if c.renewal != nil && c.renewal.Queued() {
			continue // a second would only queue behind the first
		}
		c.renewal = &batch.Request{Call: l.extend, Keys: h.key.alone(), Token: lease.token, Done: func(result batch.Result) {
			if r.votes == nil && result.Err == nil {
				// The wait in the lane does not count, so a backlog spaces renewals
				// out rather than using up the leases that they give.
				r.sent = result.Sent
			}
			r.add(readAnswer(l.extend, result))
		}}
		l.manager.servers[i].Send(c.renewal)
	}
}

func (h *hold) noteRenewal(got answer) {
	lease := h.lease
	switch got.outcome {
	case done:
		_ = h.secure(got.sent) // if the lease has ended, its holder knows
	case refused:
		lease.end(errTaken)
	default:
		lease.mu.Lock()
		defer lease.mu.Unlock()
		if lease.ended == nil && got.sent.After(h.renewed) {
			h.lastErr = got.err
			lease.emit(EventRenewalFailed, h.renewed, lease.lock.wrap(got.err))
		}
	}
}

// A holdHeap orders holds by when they are due. It keeps the times itself,
// because reading them from a million scattered holds would be most of the work.
type holdHeap []dueHold

type dueHold struct {
	due  time.Time
	hold *hold
}

func (hs holdHeap) Len() int           { return len(hs) }
func (hs holdHeap) Less(i, j int) bool { return hs[i].due.Before(hs[j].due) }

func (hs holdHeap) Swap(i, j int) {
	hs[i], hs[j] = hs[j], hs[i]
	hs[i].hold.position, hs[j].hold.position = i+1, j+1
}

func (hs *holdHeap) Push(x any) {
	h := x.(*hold)
	*hs = append(*hs, dueHold{hold: h})
	h.position = len(*hs)
}

func (hs *holdHeap) Pop() any {
	last := len(*hs) - 1
	h := (*hs)[last].hold
	(*hs)[last], *hs = dueHold{}, (*hs)[:last]
	h.position = 0
	return h
}
