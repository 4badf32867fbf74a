package watchlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
	"github.com/watchlock/watchlock/internal/batch"
)

// tryOutage is how long a call that does not wait for a holder rides out errors.
const tryOutage = time.Second

var errAnsweredLate = errors.New("the answer from Redis came too late to leave any of the TTL")

// An outageError is a failure that may pass, but outlasted the call that met it.
type outageError struct{ error }

func (e outageError) Unwrap() error { return e.error }

// An attempt is one call that asks Redis for something, and rides out errors
// until it has an answer. Only the calling goroutine uses it.
type attempt struct {
	lock   *lock
	ctx    context.Context
	wait   bool
	ticket *ticket // set for Resume
	began  time.Time

	lease     *Lease          // the one being acquired
	lost      <-chan struct{} // closed when a key that it took earlier is lost
	waiter    *waiter         // set while in a queue
	nextLapse time.Duration   // from the last refusal
	announced bool            // EventWaiting has been sent
	lastErr   error           // of the outage under way, if any
	timer     *time.Timer
}

func (l *lock) newAttempt(ctx context.Context, wait bool) *attempt {
	return &attempt{lock: l, ctx: ctx, wait: wait, began: time.Now()}
}

func (a *attempt) stop() {
	if a.timer != nil {
		a.lock.manager.timers.put(a.timer)
	}
}

func (a *attempt) announceWait() {
	if !a.announced {
		a.announced = true
		a.lock.emit(a.ctx, Event{Kind: EventWaiting}, a.began)
	}
}

// A question is one run of acquire.lua on a key.
type question struct {
	call  *batch.Call
	keys  []string
	token string
	fresh bool // it is an error for Redis to know the token already
	swap  bool // it takes over a hold, so a quorum's split is no refusal
}

// ask repeats q until it is answered, or an outage lasts too long. Repeating is
// safe because the script recognises its own token.
func (a *attempt) ask(h *hold, q question) (answer, error) {
	l := a.lock
	outage, limit, linger := min(l.ttl, tryOutage), l.patience(), l.linger()
	if a.wait {
		outage, limit, linger = l.ttl, max(l.ttl, limit), lingerBriefly
	}
	if q.swap {
		linger = lingerForAll
	}
	var began time.Time
	base := q.call
	pause := backoff.Backoff{Limit: l.renewAgainAfter()}
	for first := true; ; first, q.fresh = false, false {
		in := l.manager.inboxes.get(1)
		r := newRound(len(h.claims), linger, in.deliver)
		if r.votes != nil {
			r.votes.thorough = a.ticket != nil
		}
		if first {
			began = r.sent
		}
		if a.waiter != nil {
			q.call = l.manager.waitlist.stamp(a.waiter, base, r.sent)
		}
		h.ask(q, r)

		got, err := a.await(in, limit-r.sent.Sub(began))
		if got.outcome == done && time.Since(got.sent) >= l.validity() {
			got = answer{outcome: failed, err: errAnsweredLate}
		}
		if got.outcome == split && q.swap {
			got.outcome = failed
		}
		switch {
		case err != nil:
			return answer{}, err
		case got.outcome == undecided:
			return answer{}, outageError{withLastFailure(batch.ErrNoAnswer, a.lastErr)}
		case got.outcome != failed:
			a.lastErr = nil
			return got, nil
		case got.permanent:
			return answer{}, got.err
		case !first && time.Since(began) >= outage:
			return answer{}, outageError{fmt.Errorf("failing for %v: %w", time.Since(began).Round(time.Millisecond), got.err)}
		}
		a.lastErr = got.err
		if got, err := a.await(nil, pause.Next()); err != nil || got.outcome == done {
			return got, err
		}
	}
}

// await is the only place where an attempt waits on Redis. It returns the answer
// of in's one round, a grant, or the error that ends the attempt. The outcome is
// undecided after limit or, if in is nil, when the waitlist has news.
func (a *attempt) await(in *inbox, limit time.Duration) (answer, error) {
	if a.timer == nil {
		a.timer = a.lock.manager.timers.get(limit)
	} else {
		a.timer.Reset(limit)
	}
	var answers <-chan answer
	if in != nil {
		answers = in.answers
	}
	var news <-chan struct{}
	if a.waiter != nil {
		news = a.waiter.news
	}
	for {
		timedOut := false
		select {
		case got := <-answers:
			a.lock.manager.inboxes.put(in)
			return got, nil
		case <-a.ctx.Done():
			return answer{}, withLastFailure(contextError(a.ctx), a.lastErr)
		case <-a.lock.manager.life.Done():
			return answer{}, ErrClosed
		case <-a.lost:
			return answer{}, a.lease.endedBy()
		case <-a.timer.C:
			timedOut = true
		case <-news:
		}
		if a.waiter != nil {
			if sent, ok := a.lock.manager.waitlist.grant(a.waiter); ok {
				a.lastErr = nil
				return answer{outcome: done, sent: sent}, nil
			}
		}
		if timedOut || answers == nil {
			return answer{}, nil
		}
	}
}
