package batch

import (
	"sync"
	"time"
)

const (
	// Two batches at a time let the client prepare one while the server runs
	// the other. More would only make them smaller.
	eagerBatches = 2
	// When no batch has left for stallAfter, those in flight may be stuck, and
	// another leaves. Two lanes at maxBatches fill go-redis's pipeline pool.
	stallAfter = 5 * time.Millisecond
	maxBatches = 5

	maxBatchSize = 512
	workerIdle   = time.Second
)

// A lane is a queue of requests, and the few goroutines that send them.
type lane struct {
	owner *Sender
	send  func([]*Request)
	wake  chan struct{} // hands a turn to an idle worker

	mu       sync.Mutex
	pending  []*Request
	working  int // workers with a turn
	starting int // those of them that have yet to take a batch
	inFlight int // requests in the workers' batches
	taken    int // batches ever taken, to notice a stall
	watching bool
}

func newLane(owner *Sender, send func([]*Request)) *lane {
	return &lane{owner: owner, send: send, wake: make(chan struct{})}
}

func (l *lane) add(r *Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pending = append(l.pending, r)
	l.dispatch()
}

// drain takes back the requests that have not left.
func (l *lane) drain() []*Request {
	l.mu.Lock()
	defer l.mu.Unlock()
	pending := l.pending
	l.pending = nil
	return pending
}

// dispatch sees to it that pending requests will leave. It needs l.mu.
func (l *lane) dispatch() {
	switch {
	case len(l.pending) == 0 || l.starting > 0:
	case l.worthSending():
		l.startTurn()
	case l.working < maxBatches && !l.watching:
		l.watching = true
		taken := l.taken
		l.owner.tasks.Add()
		time.AfterFunc(stallAfter, func() { l.checkStall(taken) })
	}
}

// worthSending reports whether the pending requests should leave now. A small
// batch costs nearly as much as a large one, so it does not follow a large one.
// It needs l.mu.
func (l *lane) worthSending() bool { return l.working < eagerBatches && len(l.pending) >= l.inFlight }

func (l *lane) checkStall(takenBefore int) {
	defer l.owner.tasks.Done()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watching = false
	if l.taken == takenBefore && len(l.pending) > 0 && l.working < maxBatches {
		l.startTurn()
	}
	l.dispatch()
}

// startTurn needs l.mu.
func (l *lane) startTurn() {
	l.working++
	l.starting++
	select {
	case l.wake <- struct{}{}:
	default:
		l.owner.tasks.Go(l.work)
	}
}

// work stays for further turns, because growing a fresh stack to the depth that
// go-redis needs would slow every lone call.
func (l *lane) work() {
	idle := time.NewTicker(workerIdle)
	defer idle.Stop()
	for {
		for batch := l.begin(); batch != nil; batch = l.next(len(batch)) {
			l.send(batch)
		}
		select {
		case <-l.wake:
		case <-idle.C:
			return
		case <-l.owner.closing:
			return
		}
	}
}

// begin returns the first batch of a turn, or nil if another worker has taken it.
func (l *lane) begin() []*Request {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.starting--
	l.working--
	return l.take()
}

// next follows a batch of the given size with another, or ends the turn with nil.
func (l *lane) next(finished int) []*Request {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inFlight -= finished
	l.working--
	if len(l.pending) < maxBatchSize && !l.worthSending() {
		l.dispatch()
		return nil
	}
	return l.take()
}

// take needs l.mu. The caller has a turn unless it returns nil.
func (l *lane) take() []*Request {
	n := min(len(l.pending), maxBatchSize)
	if n == 0 {
		return nil
	}
	batch := l.pending[:n:n]
	if l.pending = l.pending[n:]; len(l.pending) == 0 {
		l.pending = nil // or the array would keep sent requests alive
	}
	l.working++
	l.inFlight += n
	l.taken++
	l.dispatch()
	return batch
}
