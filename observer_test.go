package watchlock_test

import (
	"bytes"
	"context"
	"errors"
	"log"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
)

// A journal records what an observer is given.
type journal struct {
	site    *site
	mu      sync.Mutex
	entries []journalEntry
}

type journalEntry struct {
	watchlock.Event
	tag any // the context's value for tagKey
}

type tagKey struct{}

func (s *site) journal() *journal { return &journal{site: s} }

func (j *journal) observe(ctx context.Context, e watchlock.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, journalEntry{e, ctx.Value(tagKey{})})
}

func (j *journal) option() watchlock.Option { return watchlock.WithObserver(j.observe) }

// atLeast waits for n entries, and returns all that there are.
func (j *journal) atLeast(n int) (entries []journalEntry) {
	j.site.Helper()
	j.site.eventually("the events are delivered", func() bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		entries = j.entries
		return len(entries) >= n
	})
	return entries
}

// exactly closes m, which delivers all its events, and checks their kinds.
func (j *journal) exactly(m *watchlock.Manager, want ...watchlock.EventKind) []journalEntry {
	j.site.Helper()
	j.site.ok(m.Close())
	entries := j.atLeast(0)
	j.site.assert(slices.Equal(kindsOf(entries), want), "got events %v, want %v", kindsOf(entries), want)
	return entries
}

func kindsOf(entries []journalEntry) (kinds []watchlock.EventKind) {
	for _, e := range entries {
		kinds = append(kinds, e.Kind)
	}
	return kinds
}

// blockedObserver returns an observer that stops in its first event until resume is called.
func blockedObserver() (option watchlock.Option, stopped <-chan struct{}, resume func()) {
	entered, resumed := make(chan struct{}), make(chan struct{})
	stop := sync.OnceFunc(func() {
		close(entered)
		<-resumed
	})
	return watchlock.WithObserver(func(context.Context, watchlock.Event) { stop() }), entered, sync.OnceFunc(func() { close(resumed) })
}

func (s *site) between(what string, at, earliest, latest time.Time) {
	s.Helper()
	s.assert(!at.Before(earliest), "%s is %v too early", what, earliest.Sub(at))
	s.assert(!at.After(latest), "%s is %v too late", what, at.Sub(latest))
}

// origin is the moment that the event's Duration counts from.
func (e journalEntry) origin() time.Time { return e.Time.Add(-e.Duration) }

func TestEventsTellOfAWaitAndAHoldWithTheirDurations(t *testing.T) {
	onEachServer(t, func(s *site) {
		j := s.journal()
		m := s.manager(j.option(), watchlock.WithPollInterval(time.Millisecond))
		rival, mu := s.locked(s.mutex()), m.Mutex(s.key)

		called := time.Now()
		waiting := s.start(func() error { return mu.Lock(context.WithValue(s.ctx, tagKey{}, "asker")) })
		s.queued(s.key, 1)
		queued := time.Now()
		waiting.blocked() // through many polls, which are one wait
		freed := time.Now()
		s.ok(rival.Unlock(s.ctx))
		s.ok(waiting.result())
		locked, token := time.Now(), mu.Lease().Token()
		s.ok(mu.Unlock(s.ctx))
		unlocked := time.Now()

		events := j.exactly(m, watchlock.EventWaiting, watchlock.EventAcquired, watchlock.EventReleased)
		for i, want := range []struct {
			token        string
			time, origin [2]time.Time
		}{
			{"", [2]time.Time{called, freed}, [2]time.Time{called, queued}},
			{token, [2]time.Time{freed, locked}, [2]time.Time{called, queued}},
			{token, [2]time.Time{locked, unlocked}, [2]time.Time{freed, locked}},
		} {
			e := events[i]
			s.assert(e.Key == s.key && e.Token == want.token && e.tag == "asker" && e.Err == nil && e.Dropped == 0, "wrong event: %+v", e)
			s.between("the time of "+string(e.Kind), e.Time, want.time[0], want.time[1])
			s.between("the origin of "+string(e.Kind), e.origin(), want.origin[0], want.origin[1])
		}
	})
}

func TestUncontendedHoldOfAnyKindIsTwoEvents(t *testing.T) {
	onEachServer(t, func(s *site) {
		j := s.journal()
		m := s.manager(j.option())
		work := func(context.Context) error { return nil }
		s.ok(m.MultiMutex([]string{"given first", "another"}).Do(s.ctx, work))
		s.ok(m.RWMutex("readers").RDo(s.ctx, work))
		s.ok(m.Semaphore("permits", 2).Do(s.ctx, 2, work))
		mu := s.locked(m.Mutex("detached"))
		s.ok(errorOf(mu.Detach(s.ctx)))
		s.is(mu.Unlock(s.ctx), watchlock.ErrNotHeld) // which is no event

		keys := []string{"given first", "readers", "permits", "detached"}
		for i, e := range j.exactly(m, slices.Repeat([]watchlock.EventKind{watchlock.EventAcquired, watchlock.EventReleased}, len(keys))...) {
			s.assert(e.Key == keys[i/2] && e.Err == nil, "wrong event for %q: %+v", keys[i/2], e)
		}
	})
}

func TestFailedAcquireIsReportedWithItsError(t *testing.T) {
	onEachServer(t, func(s *site) {
		j := s.journal()
		m := s.manager(j.option())
		s.locked(s.mutex())
		s.is(m.Mutex(s.key).TryLock(s.ctx), watchlock.ErrLocked)

		ctx, cancel := context.WithCancel(s.ctx)
		called := time.Now()
		waiting := s.start(func() error { return m.Mutex(s.key).Lock(ctx) })
		s.queued(s.key, 1)
		queued := time.Now()
		cancel()
		s.is(waiting.result(), context.Canceled)

		events := j.exactly(m, watchlock.EventAcquireFailed, watchlock.EventWaiting, watchlock.EventAcquireFailed)
		s.is(events[0].Err, watchlock.ErrLocked)
		s.is(events[2].Err, context.Canceled)
		s.between("the origin of the failure", events[2].origin(), called, queued)
	})
}

func TestLossIsReportedOnceWhoeverFindsIt(t *testing.T) {
	t.Parallel()
	for finder, lifetime := range map[string]time.Duration{"renewal": ttl, "Unlock": never} {
		t.Run(finder, func(t *testing.T) {
			onEachServer(t, func(s *site) {
				j := s.journal()
				m := s.manager(j.option(), watchlock.WithTTL(lifetime))
				called := time.Now()
				mu := s.locked(m.Mutex(s.key))
				locked, lease := time.Now(), mu.Lease()
				s.erase(s.key)
				if finder == "renewal" {
					j.atLeast(2)
				}
				s.is(mu.Unlock(s.ctx), watchlock.ErrLost)

				for _, e := range j.exactly(m, watchlock.EventAcquired, watchlock.EventLost, watchlock.EventReleased)[1:] {
					s.is(e.Err, watchlock.ErrLost)
					s.assert(e.Token == lease.Token(), "wrong token: %+v", e)
					s.between("the origin of "+string(e.Kind), e.origin(), called, locked)
				}
			})
		})
	}
}

func TestFailedRenewalIsReportedSinceTheLastSuccess(t *testing.T) {
	onEachServer(t, func(s *site) {
		const lifetime, grace = 2 * ttl, ttl / 10
		j := s.journal()
		m, proxy := s.proxied(j.option(), watchlock.WithTTL(lifetime), watchlock.WithGrace(grace))
		mu := s.locked(m.Mutex(s.key))
		locked, lease := time.Now(), mu.Lease()
		s.renewed(lease)
		lost := proxy.Lose(faultproxy.Request, extendCall)
		s.await("a renewal is lost", lost.Sprung)
		lastSuccess := lease.Deadline().Add(grace - lifetime)

		e := j.atLeast(2)[1]
		s.assert(e.Kind == watchlock.EventRenewalFailed && e.Token == lease.Token(), "wrong event: %+v", e)
		s.assert(e.Err != nil && !errors.Is(e.Err, watchlock.ErrLost), "the event's error is %v", e.Err)
		s.between("the origin of the failure", e.origin(), locked, lastSuccess)
		s.ok(mu.Unlock(s.ctx))
	})
}

func TestLockObserversAddToTheManagers(t *testing.T) {
	onEachServer(t, func(s *site) {
		all, first, second := s.journal(), s.journal(), s.journal()
		m := s.manager(all.option())
		a, b := m.Mutex("a", first.option()), m.Mutex("b", second.option())
		s.locked(a)
		s.ok(s.locked(b).Unlock(s.ctx))
		all.exactly(m, watchlock.EventAcquired, watchlock.EventAcquired, watchlock.EventReleased)
		first.exactly(m, watchlock.EventAcquired)
		second.exactly(m, watchlock.EventAcquired, watchlock.EventReleased)
	})
}

func TestBlockedObserverDelaysNeitherRenewalNorLoss(t *testing.T) {
	onEachServer(t, func(s *site) {
		j := s.journal()
		blocked, stopped, resume := blockedObserver()
		defer resume()
		m, proxy := s.proxied(blocked, j.option(), watchlock.WithTTL(ttl))
		mu := m.Mutex(s.key)
		s.ok(s.startLock(mu).result())
		s.await("the observer is blocked", stopped)

		s.renewed(mu.Lease())
		proxy.Refuse(true)
		s.ends(mu.Lease(), watchlock.ErrLost)
		proxy.Refuse(false)
		s.is(s.start(func() error { return mu.Unlock(s.ctx) }).result(), watchlock.ErrLost)

		// Close waits for the events, which kept their order and their own times.
		closing := s.start(m.Close)
		closing.blocked()
		resumed := time.Now()
		resume()
		s.ok(closing.result())
		events := slices.DeleteFunc(j.atLeast(0), func(e journalEntry) bool { return e.Kind == watchlock.EventRenewalFailed })
		want := []watchlock.EventKind{watchlock.EventAcquired, watchlock.EventLost, watchlock.EventReleased}
		s.assert(slices.Equal(kindsOf(events), want), "got events %v, want %v", kindsOf(events), want)
		s.assert(events[2].Time.Before(resumed), "an event has the time of its delivery")
	})
}

func TestNewestEventsAreDroppedAndCounted(t *testing.T) {
	onEachServer(t, func(s *site) {
		const kept, dropped = 4096, 10
		j := s.journal()
		blocked, stopped, resume := blockedObserver()
		defer resume()
		mu := s.mutex(blocked, j.option())
		s.ok(s.startLock(mu).result())
		s.await("the observer is blocked", stopped)

		emit := func(tag int) { s.is(mu.TryLock(context.WithValue(s.ctx, tagKey{}, tag)), watchlock.ErrLocked) }
		for i := range kept + dropped {
			emit(i)
		}
		resume()
		for i, e := range j.atLeast(1 + kept)[1:] {
			s.assert(e.tag == i && i < kept && e.Dropped == 0, "event %d is %+v", i, e)
		}
		emit(-1)
		emit(-2)
		after := j.atLeast(1 + kept + 2)[1+kept:]
		s.assert(after[0].tag == -1 && after[0].Dropped == dropped, "the event after %d drops is %+v", dropped, after[0])
		s.assert(after[1].Dropped == 0, "the drops were counted again: %+v", after[1])
	})
}

func TestSlogObserverLogsEachKindAtItsLevel(t *testing.T) {
	t.Parallel()
	var out bytes.Buffer
	observe := watchlock.SlogObserver(slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{
		Level: slog.LevelDebug,
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return a
		},
	})))
	for _, e := range []watchlock.Event{
		{Kind: watchlock.EventWaiting},
		{Kind: watchlock.EventAcquireFailed, Err: watchlock.ErrLocked},
		{Kind: watchlock.EventAcquired, Token: "t"},
		{Kind: watchlock.EventRenewalFailed, Token: "t", Err: errors.New("refused")},
		{Kind: watchlock.EventLost, Token: "t", Err: watchlock.ErrLost},
		{Kind: watchlock.EventReleased, Token: "t", Dropped: 3},
	} {
		e.Key, e.Duration = "k", time.Second
		observe(background, e)
	}
	const want = `level=DEBUG msg="watchlock waiting" key=k duration=1s
level=DEBUG msg="watchlock acquire_failed" key=k duration=1s error="already locked"
level=DEBUG msg="watchlock acquired" key=k duration=1s token=t
level=WARN msg="watchlock renewal_failed" key=k duration=1s token=t error=refused
level=ERROR msg="watchlock lost" key=k duration=1s token=t error="lock lost"
level=DEBUG msg="watchlock released" key=k duration=1s token=t dropped=3
`
	if out.String() != want {
		t.Errorf("logged:\n%swant:\n%s", &out, want)
	}
}

// It is not parallel, because it redirects the default logger.
func TestSlogObserverWithNoLoggerUsesTheDefault(t *testing.T) {
	var out bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&out) // where slog's default logger writes
	watchlock.SlogObserver(nil)(background, watchlock.Event{Kind: watchlock.EventLost, Key: "k"})
	if want := "ERROR watchlock lost key=k"; !bytes.Contains(out.Bytes(), []byte(want)) {
		t.Errorf("logged %q, want %q in it", &out, want)
	}
}
