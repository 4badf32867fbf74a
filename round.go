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

// A round counts the servers' answers to one request. A single server is a
// quorum of one.
type round struct {
	sent   time.Time
	decide func(answer) // called once; must not block
	votes  *votes       // nil if there is only one to count
}

// votes are the answers of a quorum.
type votes struct {
	servers, need int
	// linger is how long to wait for the rest, on top of the time taken so far,
	// when a majority has answered without agreeing. Without the wait a stray key
	// on a fast server would block the lock; without its bound a frozen server would.
	linger time.Duration
	// thorough puts off any outcome but done until every server has answered, so
	// that the caller knows which of them to give back.
	thorough bool

	mu        sync.Mutex
	count     [failed + 1]int // by outcome
	last      [failed + 1]answer
	permanent int // how many of the failures are
	flagged   bool
	timer     *time.Timer
	decided   bool
}

const (
	lingerBriefly = 20 * time.Millisecond // for a caller that will ask again
	lingerForAll  = maxDuration           // until each request is answered or times out
)

func majority(servers int) int { return servers/2 + 1 }

func newRound(servers int, linger time.Duration, decide func(answer)) *round {
	r := &round{sent: time.Now(), decide: decide}
	if servers > 1 {
		r.votes = &votes{servers: servers, need: majority(servers), linger: linger}
	}
	return r
}

func (r *round) add(a answer) {
	if r.votes == nil {
		a.sent = r.sent
		r.decide(a)
		return
	}
	r.settle(func() outcome { return r.tally(a) })
}

// tally needs the votes' mutex.
func (r *round) tally(a answer) outcome {
	v := r.votes
	v.count[a.outcome]++
	v.last[a.outcome], v.flagged = a, v.flagged || a.flagged
	if a.permanent {
		v.permanent++
	}
	spare := v.servers - v.need
	answered := v.count[done] + v.count[refused]
	switch {
	case v.count[done] >= v.need:
		return done
	case v.thorough && answered+v.count[failed] < v.servers:
		return undecided
	case v.count[refused] > spare:
		return refused
	case v.count[failed] > spare:
		return failed
	case answered+v.count[failed] == v.servers:
		return split
	case answered >= v.need && v.linger != lingerForAll && v.timer == nil:
		v.timer = time.AfterFunc(v.linger+time.Since(r.sent), func() {
			r.settle(func() outcome { return split })
		})
	}
	return undecided
}

// settle runs count under the votes' mutex, and announces the first outcome that it reaches.
func (r *round) settle(count func() outcome) {
	v := r.votes
	v.mu.Lock()
	result := undecided
	if !v.decided {
		result = count()
	}
	if result == undecided {
		v.mu.Unlock()
		return
	}
	v.decided = true
	if v.timer != nil {
		v.timer.Stop()
	}
	v.mu.Unlock()

	// Nothing changes decided votes, so they can be read without the mutex.
	a := v.last[result]
	switch result {
	case split:
		a.err = fmt.Errorf("%d of %d servers agreed, and %d must", v.count[done], v.servers, v.need)
	case failed:
		a.permanent = v.permanent > v.servers-v.need
		a.err = fmt.Errorf("%d of %d servers failed: %w", v.count[failed], v.servers, a.err)
	}
	a.outcome, a.sent, a.flagged = result, r.sent, v.flagged
	r.decide(a)
}
