package watchlock

import (
	"container/list"
	"sync"
	"sync/atomic"
	"time"

	"github.com/watchlock/watchlock/internal/protocol"
)

const (
	// Only so many of the waiters behind a key's first have a request out at a time.
	// So a crowd goes at the pace of Redis, and leaves room for other keys.
	mostRefreshes = 64
	// With more first requests out than this, those for one key are limited too.
	manyFirstRequests = 256
	// A place lasts at least this long for each of the key's waiters here, which
	// holds their routine refreshes to a thousand a second.
	placeTTLPerWaiter = 3 * time.Millisecond

	// A grant is used as it stands only if it leaves this long in which to renew,
	// and time for this many round trips.
	leastGrantedLease      = 500 * time.Millisecond
	leastGrantedRoundTrips = 4
)

// A waitlist holds a Manager's waiters, and decides when each next asks Redis.
//
// Every waiter refreshes its place. Only a key's first waiter here also polls,
// since none behind it can be served sooner: a long queue is as quiet as a short one.
// Its polls also tell Redis that it is alive, so a waiter that is no longer first
// still makes the one that its last refresh promised.
type waitlist struct {
	listener *listener

	firstRequests atomic.Int64 // how many calls are in firstRequest

	mu      sync.Mutex // also guards the waiters and the queues
	lastID  int64
	waiters map[int64]*waiter
	queues  map[string]*localQueue
	crowds  map[string]int // the first requests out for each key, beyond manyFirstRequests
}

// A localQueue is the part of a key's queue that belongs to this Manager.
type localQueue struct {
	key         string
	joined      int       // with those that Redis has yet to give a place
	placed      list.List // the others, in order of arrival
	turns       int       // how many waiters have a turn to refresh
	nextTurns   list.List // those that wait for one
	silentSince time.Time // the sending of the first refresh since one was answered, if any
	answered    bool      // some refresh has been
}

func (q *localQueue) noteAnswer() { q.silentSince, q.answered = time.Time{}, true }

// A waiter is one call that waits for one key.
type waiter struct {
	*settings
	id     int64
	queue  *localQueue
	joined time.Time
	wake   chan struct{} // signalled when the fields below change

	address address

	// A refresh is known by its stamp: the time from joined to its sending.
	lastSent   time.Duration
	lastQueued time.Duration    // of the last refresh that Redis answered with "still queued"
	grant      protocol.Message // the grant that echoes the latest refresh, if Granted
	roundTrip  time.Duration

	arrival  int64
	entry    *list.Element // in queue.placed
	placeFor time.Duration // what the last refresh asked for
	promised bool          // the last refresh said that another would follow within the window

	refreshNow bool      // something has happened since the last refresh was sent
	refreshAt  time.Time // to keep the place
	pollAt     time.Time // if first here, or promised
	hasTurn    bool
	turnEntry  *list.Element // in queue.nextTurns
	asking     bool          // a refresh has had no answer yet
}

// firstRequest runs send, unless a crowd of calls is asking for key already. Nearly
// all of those will be refused, so the rest go straight to the queue, which paces them.
func (wl *waitlist) firstRequest(key string, send func()) {
	defer wl.firstRequests.Add(-1)
	if wl.firstRequests.Add(1) > manyFirstRequests {
		defer wl.countCrowd(key, -1)
		if wl.countCrowd(key, 1) > mostRefreshes {
			return
		}
	}
	send()
}

func (wl *waitlist) countCrowd(key string, change int) int {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	if wl.crowds == nil {
		wl.crowds = map[string]int{}
	}
	n := wl.crowds[key] + change
	if wl.crowds[key] = n; n == 0 {
		delete(wl.crowds, key)
	}
	return n
}

// join adds a waiter for key, which asks for the front of the queue if front is set.
func (wl *waitlist) join(key string, s *settings, front bool) *waiter {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	if wl.queues == nil {
		wl.waiters, wl.queues = map[int64]*waiter{}, map[string]*localQueue{}
	}
	queue := wl.queues[key]
	if queue == nil {
		queue = &localQueue{key: key}
		wl.queues[key] = queue
	}
	queue.joined++
	wl.lastID++
	w := &waiter{settings: s, id: wl.lastID, queue: queue, joined: time.Now(), wake: make(chan struct{}, 1)}
	if front {
		w.arrival = protocol.FrontArrival
	}
	w.address = wl.listener.open(key, func() {
		wl.mu.Lock()
		defer wl.mu.Unlock()
		w.requestRefresh()
	})
	wl.waiters[w.id] = w
	return w
}

// leave removes w, which has won the key if won is set.
func (wl *waitlist) leave(w *waiter, won, exclusive bool) {
	w.address.close()
	wl.mu.Lock()
	defer wl.mu.Unlock()
	delete(wl.waiters, w.id)
	w.endTurn()
	if won {
		w.queue.noteAnswer()
	}
	if w.queue.joined--; w.queue.joined == 0 {
		delete(wl.queues, w.queue.key)
	}
	if next := w.stepOut(); next != nil && !next.promised && exclusive && w.grant.Granted {
		// Messages are getting through, and the holders that next last saw are gone.
		next.pollAt = time.Now().Add(next.pollEvery())
	}
}

// untilRefresh returns how long w may sleep before it asks Redis.
func (wl *waitlist) untilRefresh(w *waiter) time.Duration {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	polls, now := w.isFirst() || w.promised, time.Now()
	due := w.refreshAt
	switch {
	case w.refreshNow || w.entry == nil:
		due = now
	case polls && w.pollAt.Before(due):
		due = w.pollAt
	}
	if due.After(now) || polls || w.hasGrant() {
		return due.Sub(now)
	}
	if w.takeTurn() {
		return 0
	}
	return protocol.Never // endTurn wakes it
}

// refreshing returns the place to ask for in the refresh that w is about to send.
func (wl *waitlist) refreshing(w *waiter) *protocol.QueueEntry {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	if w.queue.silentSince.IsZero() {
		w.queue.silentSince = time.Now()
	}
	quiet := w.queue.joined > 1 && !w.isFirst()
	if w.placeFor = w.placeTTL(); quiet {
		w.placeFor = max(w.placeFor, time.Duration(w.queue.joined)*placeTTLPerWaiter)
	}
	w.promised = !quiet && w.window() < w.placeFor
	if w.asking { // the last one failed, and an outage must reach those behind too
		w.endTurn()
	}
	w.lastSent, w.refreshNow, w.asking = time.Since(w.joined), false, true
	return &protocol.QueueEntry{
		Channel: w.address.channel(), Echo: protocol.Echo{Waiter: w.id, Stamp: w.lastSent, PlaceTTL: w.placeFor},
		Window: w.window(), Quiet: quiet,
		Arrival: w.arrival, // so that a waiter that was taken for dead gets its place back
	}
}

// queued records that Redis answered w's last refresh with a place in the queue.
func (wl *waitlist) queued(w *waiter, reply protocol.Reply) {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	w.asking = false
	w.endTurn()
	sent, now := w.joined.Add(w.lastSent), time.Now()
	w.lastQueued, w.roundTrip = w.lastSent, now.Sub(sent)
	w.queue.noteAnswer()
	w.refreshAt, w.pollAt = sent.Add(w.placeFor/3), sent.Add(w.pollEvery())
	if lapse := now.Add(afterLapse(reply.RetryIn)); lapse.Before(w.pollAt) {
		w.pollAt = lapse
	}
	if w.entry == nil || w.arrival != reply.Arrival {
		w.stepOut()
		w.arrival = reply.Arrival
		w.stepIn()
	}
}

// silence returns how long Redis has left the waiters of w's key without an answer,
// and whether they ever had one. Most of them seldom ask, and learn of an outage
// only from the first.
func (wl *waitlist) silence(w *waiter) (length time.Duration, answered bool) {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	if !w.queue.silentSince.IsZero() {
		length = time.Since(w.queue.silentSince)
	}
	return length, w.queue.answered
}

// usableGrant reports whether a message has made w the holder, and the sending
// time from which a whole lease would end when the granted one does.
//
// The grant counts from the refresh that it echoes, since a later one may never
// have arrived. A waiter ignores a grant that leaves too little time to renew, or
// that would have it trust the server's clock for longer than one TTL. It asks
// Redis again instead, and the reply settles the matter.
func (wl *waitlist) usableGrant(w *waiter) (sent time.Time, ok bool) {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	if !w.hasGrant() || w.mustConfirm() || w.grant.Lasts > w.ttl {
		return time.Time{}, false
	}
	sent = w.joined.Add(w.grant.Stamp + w.grant.Lasts - w.ttl)
	least := min(leastGrantedLease, (w.leaseDuration()-w.renewEvery())/2)
	return sent, w.leaseDuration()-time.Since(sent) > max(least, leastGrantedRoundTrips*w.roundTrip)
}

// deliver handles a message from the scripts.
func (wl *waitlist) deliver(payload string) {
	message, err := protocol.ParseMessage(payload)
	wl.mu.Lock()
	defer wl.mu.Unlock()
	w := wl.waiters[message.Waiter]
	if err != nil || w == nil || message.Stamp > w.lastSent {
		return // it is not ours, or its waiter has left and its rollback passes the lock on
	}
	if message.Granted && message.Stamp >= w.grant.Stamp {
		w.grant = message
	}
	w.requestRefresh()
}

// refreshAll makes the waiters ask for themselves, as they may have missed a message.
func (wl *waitlist) refreshAll() {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	for _, w := range wl.waiters {
		w.requestRefresh()
	}
}

// The methods of a waiter need the waitlist's mutex.

// hasGrant is false for a grant that predates a refresh to which Redis answered
// "still queued": whatever it gave has been lost since.
func (w *waiter) hasGrant() bool { return w.grant.Granted && w.grant.Stamp >= w.lastQueued }

func (w *waiter) isFirst() bool { return w.entry != nil && w.entry.Prev() == nil }

func (w *waiter) pollEvery() time.Duration { return min(w.poll, w.placeTTL()/3) }

func (w *waiter) requestRefresh() {
	w.refreshNow = true
	signal(w.wake)
}

// takeTurn reports whether w may refresh now, and otherwise puts it in line for that.
func (w *waiter) takeTurn() bool {
	switch q := w.queue; {
	case w.hasTurn || w.turnEntry != nil:
	case q.turns < mostRefreshes:
		w.hasTurn = true
		q.turns++
	default:
		w.turnEntry = q.nextTurns.PushBack(w)
	}
	return w.hasTurn
}

// endTurn passes w's turn on, or takes it out of the line for one.
func (w *waiter) endTurn() {
	switch q := w.queue; {
	case w.turnEntry != nil:
		q.nextTurns.Remove(w.turnEntry)
	case w.hasTurn && q.nextTurns.Len() == 0:
		q.turns--
	case w.hasTurn:
		next := q.nextTurns.Remove(q.nextTurns.Front()).(*waiter)
		next.hasTurn, next.turnEntry = true, nil
		signal(next.wake)
	}
	w.hasTurn, w.turnEntry = false, nil
}

func (w *waiter) stepIn() {
	placed := &w.queue.placed
	for ahead := placed.Back(); ahead != nil; ahead = ahead.Prev() {
		if ahead.Value.(*waiter).arrival <= w.arrival {
			w.entry = placed.InsertAfter(w, ahead)
			return
		}
	}
	w.entry = placed.PushFront(w)
}

// stepOut takes w out of its local queue. It wakes and returns whoever thereby becomes first.
func (w *waiter) stepOut() (next *waiter) {
	if w.entry == nil {
		return nil
	}
	if w.isFirst() && w.entry.Next() != nil {
		next = w.entry.Next().Value.(*waiter)
		signal(next.wake)
	}
	w.queue.placed.Remove(w.entry)
	w.entry = nil
	return next
}
