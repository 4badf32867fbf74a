package watchlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
	"github.com/watchlock/watchlock/internal/batch"
)

// Release ends this hold, and no other. For a Mutex's lease it is the same as
// [Mutex.Unlock], which describes the results.
func (l *Lease) Release(context.Context) error {
	ok, lost := l.giveUp(ErrNotHeld)
	if !ok {
		return l.lock.wrap(ErrNotHeld)
	}
	return l.finish(lost, l.releaseKeys(nil))
}

// giveUp ends the lease at its holder's wish. Only the first call is ok, and it
// must be followed by finish. lost says why the hold did not last until now.
func (l *Lease) giveUp(cause error) (ok bool, lost error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.released {
		return false, nil
	}
	l.released = true
	l.lock.current.CompareAndSwap(l, nil)

	now := time.Now()
	l.endIfLapsed(now)
	if lost = l.ended; !errors.Is(lost, ErrLost) {
		lost = l.lapse(now) // Close stopped the timers, but not the clock
	}
	l.endLocked(cause)
	return true, lost
}

// finish opens the gate, and reports how the hold ended.
func (l *Lease) finish(lost, releaseErr error) error {
	err := releaseErr
	if lost != nil {
		err = lost
	}
	err = l.lock.wrap(err)
	if errors.Is(err, ErrLost) && !errors.Is(l.endedBy(), ErrLost) {
		l.emit(EventLost, l.acquired, err)
	}
	l.emit(EventReleased, l.acquired, err)
	l.lock.leave()
	return err
}

// releaseKeys waits for every key's release until stop closes or patience runs
// out. The releases go on in the background after that.
func (l *Lease) releaseKeys(stop <-chan struct{}) error {
	l.lock.manager.tasks.Add()
	defer l.lock.manager.tasks.Done()
	in := l.lock.manager.inboxes.get(len(l.holds))
	for i := range l.holds {
		h := &l.holds[i]
		r := newRound(len(h.claims), l.lock.linger(), in.deliver)
		for server := range h.claims {
			h.release(server, r)
		}
	}

	timer := l.lock.manager.timers.get(l.lock.patience())
	defer l.lock.manager.timers.put(timer)
	var err error
	for range l.holds {
		select {
		case got := <-in.answers:
			switch {
			case got.outcome == refused:
				err = errTaken
			case got.flagged:
				err = errRevoked
			case got.outcome == failed && err == nil:
				err = fmt.Errorf("releasing: %w", got.err)
			}
			continue
		case <-timer.C:
		case <-stop:
		}
		return errors.Join(err, withLastFailure(fmt.Errorf("releasing: %w", batch.ErrNoAnswer), l.lastFailure()))
	}
	l.lock.manager.inboxes.put(in)
	return err
}

func (l *Lease) lastFailure() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.holds {
		if err := l.holds[i].lastErr; err != nil {
			return err
		}
	}
	return nil
}

// abandon releases a hold that never became a lock. If some servers are known
// to have granted it, it reports true and calls released once they have answered.
func (h *hold) abandon(released func(answer)) bool {
	var granted, others []int
	h.lease.mu.Lock()
	for server := range h.claims {
		if h.claims[server].granted {
			granted = append(granted, server)
		} else {
			others = append(others, server)
		}
	}
	h.lease.mu.Unlock()

	r := newRound(len(granted), lingerForAll, released)
	if r.votes != nil {
		r.votes.need = len(granted)
	}
	for _, server := range granted {
		h.release(server, r)
	}
	for _, server := range others {
		h.release(server, nil)
	}
	return len(granted) > 0
}

// release removes the token from one server, and gives the answer to r, if any.
func (h *hold) release(server int, r *round) {
	h.lease.mu.Lock()
	claim := &h.claims[server]
	claim.withdrawAcquire()
	needed := claim.known || claim.inFlight > 0
	h.lease.mu.Unlock()

	c := &cleanup{hold: h, server: server, round: r, began: time.Now(), pause: backoff.Backoff{Limit: time.Second}}
	if !needed {
		c.report(answer{outcome: refused})
		return
	}
	h.lease.lock.manager.tasks.Add()
	c.send()
}
