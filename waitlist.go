package watchlock

import (
	"container/list"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/watchlock/watchlock/internal/batch"
)

// A waitlist holds a Manager's waiters, and decides when each next asks Redis.
//
// Every waiter refreshes its place. Only a key's first waiter here also polls,
// since none behind it can be served sooner: a long queue is as quiet as a short one.
type waitlist struct {
	manager *Manager

	mu        sync.Mutex // also guards the waiters
	channel   string
	listening bool
	lastID    int64
	waiters   map[int64]*waiter
	lines     map[string]*list.List // each key's queued waiters, in order of arrival
}

type waiter struct {
	*settings
	id      int64
	key     string
	channel string
	joined  time.Time
	news    chan struct{} // signalled when the fields below change

	// A refresh is numbered by its stamp: the time from joined to its sending.
	// The place stores the stamp and a grant echoes it, because the lease must
	// count from that refresh. The last one sent may never have arrived.
	lastSent, lastQueued, granted time.Duration

	arrival   int64
	inLine    *list.Element
	prompted  bool      // something has happened since the last refresh was sent
	refreshAt time.Time // to keep the place
	pollAt    time.Time // if first in line
}

const noStamp time.Duration = -1

func (wl *waitlist) join(key string, s *settings) *waiter {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	if wl.waiters == nil {
		wl.channel = reservedPrefix + uuid.NewString()
		wl.waiters, wl.lines = map[int64]*waiter{}, map[string]*list.List{}
	}
	if !wl.listening {
		wl.listening = true
		wl.manager.tasks.Go(wl.listen)
	}
	wl.lastID++
	w := &waiter{
		settings: s, id: wl.lastID, key: key, channel: wl.channel, joined: time.Now(),
		news: make(chan struct{}, 1), granted: noStamp,
	}
	wl.waiters[w.id] = w
	return w
}

func (wl *waitlist) leave(w *waiter, exclusive bool) {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	delete(wl.waiters, w.id)
	if next := wl.stepOut(w); next != nil && exclusive && w.granted != noStamp {
		// Messages are getting through, and the holders that next last saw are gone.
		next.pollAt = time.Now().Add(next.poll)
	}
}

// stepOut takes w out of its line, and returns who thereby becomes first.
func (wl *waitlist) stepOut(w *waiter) *waiter {
	if w.inLine == nil {
		return nil
	}
	line := wl.lines[w.key]
	wasFirst := line.Front() == w.inLine
	line.Remove(w.inLine)
	w.inLine = nil
	if line.Len() == 0 {
		delete(wl.lines, w.key)
		return nil
	}
	if !wasFirst {
		return nil
	}
	next := line.Front().Value.(*waiter)
	signal(next.news)
	return next
}

func (wl *waitlist) stepIn(w *waiter) {
	line := wl.lines[w.key]
	if line == nil {
		line = list.New()
		wl.lines[w.key] = line
	}
	for ahead := line.Back(); ahead != nil; ahead = ahead.Prev() {
		if ahead.Value.(*waiter).arrival <= w.arrival {
			w.inLine = line.InsertAfter(w, ahead)
			return
		}
	}
	w.inLine = line.PushFront(w)
}

// stamp returns call as the refresh that w is about to send.
func (wl *waitlist) stamp(w *waiter, call *batch.Call, sent time.Time) *batch.Call {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	w.lastSent, w.prompted = sent.Sub(w.joined), false
	stamped := *call
	stamped.Alone = true
	stamped.Args = append(slices.Clip(call.Args), "note", fmt.Sprintf("%d:%d", w.id, w.lastSent))
	return &stamped
}

// queued records that a refresh was answered with a place in the queue.
func (wl *waitlist) queued(w *waiter, got answer) {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	w.lastQueued = got.sent.Sub(w.joined)
	w.refreshAt = got.sent.Add(w.placeTTL() / 3)
	w.pollAt = got.sent.Add(w.poll)
	// Redis counts whole milliseconds, and a key lives through its last one.
	if lapse := time.Now().Add(got.nextLapse + time.Millisecond); got.nextLapse >= 0 && lapse.Before(w.pollAt) {
		w.pollAt = lapse
	}
	if w.inLine == nil || w.arrival != got.arrival {
		wl.stepOut(w)
		w.arrival = got.arrival
		wl.stepIn(w)
	}
}

// untilRefresh returns how long the queued waiter w may sleep.
func (wl *waitlist) untilRefresh(w *waiter) time.Duration {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	switch {
	case w.prompted:
		return 0
	case w.inLine.Prev() == nil && w.pollAt.Before(w.refreshAt):
		return time.Until(w.pollAt)
	}
	return time.Until(w.refreshAt)
}

// grant reports whether a message has made w the holder, and from when its lease
// counts. A grant that does not qualify only prompts a refresh, which settles it.
func (wl *waitlist) grant(w *waiter) (sent time.Time, ok bool) {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	if w.mustConfirm() || w.granted < w.lastQueued {
		return time.Time{}, false
	}
	// A lease must start with at least half the usual time in which to renew.
	sent = w.joined.Add(w.granted)
	return sent, time.Since(sent) < (w.renewEvery()+w.validity())/2
}

// deliver handles a message from the scripts: "granted id:stamp" or "retry id:stamp".
func (wl *waitlist) deliver(message string) {
	news, note, _ := strings.Cut(message, " ")
	idText, stampText, _ := strings.Cut(note, ":")
	id, idErr := strconv.ParseInt(idText, 10, 64)
	stamp, stampErr := strconv.ParseInt(stampText, 10, 64)

	wl.mu.Lock()
	defer wl.mu.Unlock()
	w := wl.waiters[id]
	if idErr != nil || stampErr != nil || w == nil || time.Duration(stamp) > w.lastSent {
		return
	}
	if news == "granted" {
		w.granted = max(w.granted, time.Duration(stamp))
	}
	w.prompt()
}

// promptAll makes the waiters ask for themselves, as they may have missed a message.
func (wl *waitlist) promptAll() {
	wl.mu.Lock()
	defer wl.mu.Unlock()
	for _, w := range wl.waiters {
		w.prompt()
	}
}

func (w *waiter) prompt() {
	w.prompted = true
	signal(w.news)
}
