package watchlock

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
	"github.com/watchlock/watchlock/internal/limits"
	"github.com/watchlock/watchlock/internal/protocol"
)

// watch is the reader's side: it runs on the caller's goroutine, and takes the
// latest reading whenever the caller is ready for one.
func watch(ctx context.Context, m *Manager, key string) iter.Seq2[State, error] {
	return func(yield func(State, error) bool) {
		l := newLock(m, []string{key}, nil)
		if err := l.check(ctx); err != nil {
			yield(State{}, l.wrap(err))
			return
		}
		f, stale := m.watches.join(l)
		defer m.watches.leave(f)
		var shown *reading
		for {
			latest, replaced := m.watches.latest(f)
			if latest.number > stale && latest.differsFrom(shown) {
				state := latest.state // other readers have it too
				state.Holders, state.Waiters = slices.Clone(state.Holders), slices.Clone(state.Waiters)
				if shown = &latest; !yield(state, l.wrap(latest.err)) || latest.final() {
					return
				}
			}
			select {
			case <-replaced:
			case <-ctx.Done():
			case <-m.life.Done():
			}
			if ctx.Err() != nil || m.life.Err() != nil {
				return
			}
		}
	}
}

// A reading is the outcome of one look at a key.
type reading struct {
	number int // of the look, counted from 1 as each begins
	state  State
	err    error
}

func (r reading) final() bool { return r.err != nil && !errors.Is(r.err, ErrUnavailable) }

func (r reading) differsFrom(shown *reading) bool {
	return shown == nil || r.final() || (r.err == nil) != (shown.err == nil) || !sameHolders(r.state, shown.state)
}

// watches has one feed for each key that is watched, however many read it.
type watches struct {
	mu    sync.Mutex // also guards the feeds
	feeds map[string]*feed
}

// A feed is a goroutine that keeps reading one key. It looks once at a time, so
// its readings never go back. It ends with its last reader, or with the Manager.
type feed struct {
	lock    *lock
	address address
	wake    chan struct{}
	stop    context.CancelFunc
	readers int

	begun    int // how many looks have
	latest   reading
	replaced chan struct{} // closed when latest is
}

// join adds a reader. The readings up to stale began before this call, and so
// may not show what the caller has just done.
func (ws *watches) join(l *lock) (f *feed, stale int) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if f = ws.feeds[l.name]; f != nil {
		f.readers++
		signal(f.wake)
		return f, f.begun
	}
	ctx, stop := context.WithCancel(l.manager.life)
	f = &feed{lock: l, wake: make(chan struct{}, 1), stop: stop, readers: 1, replaced: make(chan struct{})}
	if ws.feeds == nil {
		ws.feeds = map[string]*feed{}
	}
	f.address = l.manager.listener.open(l.name, func() { signal(f.wake) })
	ws.feeds[l.name] = f
	l.manager.tasks.Go(func() { ws.run(ctx, f) })
	return f, 0
}

func (ws *watches) leave(f *feed) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if f.readers--; f.readers == 0 {
		delete(ws.feeds, f.lock.name)
		f.stop()
		f.address.close()
	}
}

func (ws *watches) latest(f *feed) (_ reading, replaced <-chan struct{}) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	return f.latest, f.replaced
}

// refresh makes a key's feed look again. If it is looking now, it does so once more afterwards.
func (ws *watches) refresh(key string) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if f := ws.feeds[key]; f != nil {
		signal(f.wake)
	}
}

func (ws *watches) refreshAll() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, f := range ws.feeds {
		signal(f.wake)
	}
}

func (ws *watches) run(ctx context.Context, f *feed) {
	l := f.lock
	// Each look also asks Redis for messages, until a few looks from now.
	every := min(l.poll, max(l.renewEvery(), limits.DefaultPoll))
	request := protocol.Watch{For: 2*every + l.requestTimeout()}
	for retry := (backoff.Backoff{Limit: min(every, limits.DefaultPoll)}); ; {
		ws.mu.Lock()
		f.begun++
		next, last := reading{number: f.begun}, f.latest
		ws.mu.Unlock()
		began := time.Now()
		request.Channel = f.address.channel()
		if next.state, next.err = lookPastDisagreement(ctx, f, look{watch: request, shown: &last.state}); ctx.Err() != nil {
			return
		}
		ws.mu.Lock()
		close(f.replaced)
		f.latest, f.replaced = next, make(chan struct{})
		ws.mu.Unlock()

		pause := min(every-time.Since(began), untilLapse(next.state))
		if next.err != nil {
			pause = retry.Next()
		} else {
			retry.Reset()
		}
		select {
		case <-f.wake:
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
	}
}

// lookPastDisagreement inspects f's key. A quorum's servers often disagree for a
// moment, while a change is on its way to them. To report what a minority shows then
// could take the watch backwards, so it looks again, and waits longer for a slow
// server each time. It takes a minority's word only once the disagreement has lasted.
func lookPastDisagreement(ctx context.Context, f *feed, how look) (State, error) {
	l := f.lock
	for began := time.Now(); ; {
		if how.tieWait = max(time.Since(began)/2, firstTieWait); time.Since(began) >= l.longTieWait() {
			how.tieWait = 0
		}
		state, err := inspect(ctx, l.manager, l.keys[0], how)
		if !errors.Is(err, errUndecided) {
			return state, err
		}
		select {
		case <-f.wake:
		case <-time.After(how.tieWait):
		case <-ctx.Done():
		}
	}
}

// untilLapse returns when a holder will be gone unless it renews, which nobody announces.
func untilLapse(state State) time.Duration {
	soonest := protocol.Never
	if state.Kind != KindFree && state.TTL >= 0 {
		soonest = min(soonest, state.TTL)
	}
	for _, holder := range state.Holders {
		if holder.TTL >= 0 {
			soonest = min(soonest, holder.TTL)
		}
	}
	return afterLapse(soonest)
}

// signal leaves a token in a channel of capacity one, unless one is there.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
