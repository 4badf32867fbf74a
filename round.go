package watchlock

import (
	"fmt"
	"sync"
	"time"
)

type outcome int

const (
	undecided outcome = iota
	done
	refused // on a quorum, by enough servers to rule out a majority
	split   // a majority of a quorum answered, but did not agree
	failed
)

// An answer is what one server, or a round of them, made of a request.
type answer struct {
	outcome outcome
	sent    time.Time // no later than the sending of the request

	fence   int64 // when done
	flagged bool  // when done: an acquire's token held already, or a release's was revoked

	nextLapse time.Duration // when refused: until a holder or waiter may lapse; negative for never
	arrival   int64         // when refused: the waiter's number in the queue

	err       error // when failed
	permanent bool  // when failed: asking again would not help
}

// splitLinger is how long a round that a majority has answered without agreeing
// waits for the rest, on top of the time that it has taken so far. Without the
// wait a stray key on the fastest server would block the lock; without its
// bound a frozen server would.
const splitLinger = 20 * time.Millisecond

// A round counts the servers' answers to one request. A single server is a
// quorum of one.
type round struct {
	servers, need int
	sent          time.Time
	patient       bool         // wait for every server, rather than decide on a split
	decide        func(answer) // called once; must not block

	mu        sync.Mutex
	count     [failed + 1]int // by outcome
	permanent int             // how many of the failures are
	last      [failed + 1]*answer
	linger    *time.Timer
	decided   bool
}

func majority(servers int) int { return servers/2 + 1 }

func newRound(servers int, decide func(answer)) *round {
	return &round{servers: servers, need: majority(servers), sent: time.Now(), decide: decide}
}

func (r *round) add(a answer) {
	if r.servers == 1 {
		a.sent = r.sent
		r.decide(a)
		return
	}
	r.settle(func() outcome { return r.tally(a) })
}

// tally needs r.mu.
func (r *round) tally(a answer) outcome {
	r.count[a.outcome]++
	r.last[a.outcome] = &a
	if a.permanent {
		r.permanent++
	}
	spare := r.servers - r.need
	answered := r.count[done] + r.count[refused]
	switch {
	case r.count[done] >= r.need:
		return done
	case r.count[refused] > spare:
		return refused
	case r.count[failed] > spare:
		return failed
	case answered+r.count[failed] == r.servers:
		return split
	case answered >= r.need && !r.patient && r.linger == nil:
		r.linger = time.AfterFunc(splitLinger+time.Since(r.sent), func() {
			r.settle(func() outcome { return split })
		})
	}
	return undecided
}

// settle runs count under r.mu, and announces the first outcome that it reaches.
func (r *round) settle(count func() outcome) {
	r.mu.Lock()
	result := undecided
	if !r.decided {
		result = count()
	}
	if result == undecided {
		r.mu.Unlock()
		return
	}
	r.decided = true
	if r.linger != nil {
		r.linger.Stop()
	}
	r.mu.Unlock()

	// Nothing changes a decided round, so it can be read without the mutex.
	var a answer
	if result == split {
		a = answer{outcome: split, nextLapse: -1}
		a.err = fmt.Errorf("%d of %d servers agreed, and %d must", r.count[done], r.servers, r.need)
	} else {
		a = *r.last[result]
	}
	if result == failed {
		a.permanent = r.permanent > r.servers-r.need
		a.err = fmt.Errorf("%d of %d servers failed: %w", r.count[failed], r.servers, a.err)
	}
	a.sent = r.sent
	r.decide(a)
}
