package watchlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
	"github.com/watchlock/watchlock/internal/batch"
)

// Whether a call waits for a holder.
const (
	waiting = true
	trying  = false
)

// acquire is the one way into every kind of lock.
func (l *lock) acquire(ctx context.Context, wait bool) (*Lease, error) {
	return l.newAttempt(ctx, wait).acquire()
}

func (a *attempt) acquire() (*Lease, error) {
	l := a.lock
	l.manager.tasks.Add() // before the check for Close, so that Close waits for the rollback
	defer l.manager.tasks.Done()
	defer a.stop()

	if err := l.check(a.ctx); err != nil {
		return nil, l.wrap(err)
	}
	if err := a.enter(); err != nil {
		return nil, a.fail(err)
	}
	held := false
	defer func() { // deferred, because a tokenFunc may panic
		if !held {
			l.leave()
		}
	}()
	if err := a.contend(); err != nil {
		return nil, a.fail(err)
	}
	held = true
	if l.gate != nil {
		l.current.Store(a.lease)
	}
	return a.lease, nil
}

func (a *attempt) fail(err error) error {
	err = a.lock.wrap(err)
	a.lock.emit(a.ctx, Event{Kind: EventAcquireFailed, Err: err}, a.began)
	return err
}

// enter passes the local gate.
func (a *attempt) enter() error {
	l := a.lock
	if err := l.checkNesting(a.ctx); err != nil || l.gate == nil {
		return err
	}
	select {
	case l.gate <- struct{}{}:
		return nil
	default:
	}
	if !a.wait {
		return fmt.Errorf("%w through this Mutex value", ErrLocked)
	}
	a.announceWait()
	select {
	case l.gate <- struct{}{}:
		return nil
	case <-a.ctx.Done():
		return contextError(a.ctx)
	case <-l.manager.life.Done():
		return ErrClosed
	}
}

// contend tries for the whole lock. It starts over when a quorum refuses, when
// one key is lost while it waits for the next, or when Resumes collide.
func (a *attempt) contend() error {
	l := a.lock
	for pause := (backoff.Backoff{Limit: l.poll}); ; {
		if err := a.checkTicket(); err != nil {
			return err
		}
		// Always a new token: a delayed release of the last would delete this hold.
		token, err := l.newToken()
		if err != nil {
			return err
		}
		a.lease = newLease(a.ctx, l, token)
		a.lease.ticket = a.ticket
		if err = a.takeAll(); err == nil {
			return nil
		}
		confirmed := a.rollBack()
		switch {
		case errors.Is(err, errTicketSpent):
			// Two Resumes may each have got a part. The later of their next checks
			// finds the ticket good, but only if both parts are back by then.
			if !confirmed || a.lease.unsettled() {
				return errTicketInDoubt
			}
		case a.wait && (errors.Is(err, ErrLocked) || errors.Is(err, ErrLost)):
			a.announceWait()
		default:
			return err
		}
		delay := pause.Next()
		if a.nextLapse > 0 {
			delay = min(delay, a.nextLapse+time.Millisecond)
		}
		if _, err := a.await(nil, delay); err != nil {
			return err
		}
	}
}

func (a *attempt) takeAll() error {
	l, lease := a.lock, a.lease
	several := len(lease.holds) > 1
	ttl := a.keyTTL()
	if several {
		ttl = l.ttl // no minimum hold until all the keys are ours
		a.lost = lease.ctx.Done()
		defer func() { a.lost = nil }()
	}
	for i := range lease.holds {
		if err := a.take(&lease.holds[i], ttl); err != nil {
			return err
		}
	}
	if several && (l.fencing || l.minHold > 0 || l.fixed) {
		if err := a.align(); err != nil {
			return err
		}
	}
	return lease.begin(a.began)
}

// keyTTL is the TTL that the final acquire gives a key. A ticket's keys have its
// minimum hold already, and get no other.
func (a *attempt) keyTTL() time.Duration {
	if a.ticket != nil {
		return a.lock.ttl
	}
	return max(a.lock.ttl, a.lock.minHold)
}

// take gets one key, and puts it in the watchdog's care.
func (a *attempt) take(h *hold, ttl time.Duration) error {
	l := a.lock
	// The first request does not queue, so it is the same for every lock and
	// shares a script call with the others. It also leaves nothing to clean up.
	q := question{call: l.plainAcquire, keys: h.key, token: a.lease.token, fresh: l.tokenFunc != nil}
	if a.ticket != nil {
		q.call, q.swap = l.acquireCall(ttl, "from", a.ticket.marker()), true
	} else if l.share != nil || ttl != l.ttl {
		q.call = l.acquireCall(ttl, l.share...)
	}
	got, err := a.ask(h, q)
	if err == nil && got.outcome != done && a.wait && !l.manager.quorum {
		got, err = a.queue(h, q.call)
	}
	switch {
	case err != nil:
		return err
	case got.outcome == done:
		a.lease.fence = max(a.lease.fence, got.fence)
		return h.secure(got.sent)
	case a.ticket != nil:
		return errTicketSpent
	}
	a.nextLapse = got.nextLapse
	return ErrLocked
}

// queue waits in the key's queue until the key is ours.
func (a *attempt) queue(h *hold, call *batch.Call) (answer, error) {
	a.announceWait()
	list := &a.lock.manager.waitlist
	w := list.join(h.key[0], a.lock.settings)
	a.waiter = w
	defer func() {
		a.waiter = nil
		list.leave(w, a.lock.share == nil)
	}()

	refresh := *call
	refresh.Args = append(slices.Clip(call.Args), "wait", milliseconds(a.lock.placeTTL()), "channel", w.channel)
	for {
		got, err := a.ask(h, question{call: &refresh, keys: h.key, token: a.lease.token})
		if err != nil || got.outcome == done {
			return got, err
		}
		list.queued(w, got)
		for due := false; !due; due = list.untilRefresh(w) <= 0 {
			if got, err = a.await(nil, list.untilRefresh(w)); err != nil || got.outcome == done {
				return got, err
			}
		}
	}
}

// align gives keys that were taken one by one the same full TTL, and writes the
// lease's fence back to each, so that any later holder of any of them outranks it.
func (a *attempt) align() error {
	l, lease := a.lock, a.lease
	call := l.acquireCall(a.keyTTL(), "from", lease.token, "floor", strconv.FormatInt(lease.fence, 10))
	for i := range lease.holds {
		h := &lease.holds[i]
		got, err := a.ask(h, question{call: call, keys: h.key, token: lease.token, swap: true})
		if err != nil {
			return err
		}
		if got.outcome != done {
			return errTaken
		}
		if err := h.secure(got.sent); err != nil {
			return err
		}
	}
	return nil
}

// rollBack gives up whatever the lease's token may have got. It waits briefly
// for the keys that it is known to hold, so that the caller finds them free,
// and reports whether Redis confirmed that.
func (a *attempt) rollBack() bool {
	a.lease.end(ErrNotHeld)
	var pending []*inbox
	for i := range a.lease.holds {
		if in := a.lock.manager.inboxes.get(1); a.lease.holds[i].abandon(in.deliver) {
			pending = append(pending, in)
		}
	}
	confirmed := true
	for _, in := range pending {
		got, _ := a.await(in, a.lock.requestTimeout())
		if got.outcome == undecided {
			return false
		}
		confirmed = confirmed && got.outcome == done
	}
	return confirmed
}
