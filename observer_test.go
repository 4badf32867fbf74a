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
	fixture *fixture
	mu      sync.Mutex
	entries []journalEntry
}

type journalEntry struct {
	watchlock.Event
	tag any // the context's value for tagKey
}

type tagKey struct{}

func (f *fixture) newJournal() *journal { return &journal{fixture: f} }

func (j *journal) observe(ctx context.Context, e watchlock.Event) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, journalEntry{e, ctx.Value(tagKey{})})
}

func (j *journal) option() watchlock.Option { return watchlock.WithObserver(j.observe) }

// awaitAtLeast waits for n entries, and returns all that there are.
func (j *journal) awaitAtLeast(n int) (entries []journalEntry) {
	j.fixture.Helper()
	j.fixture.eventually("the events are delivered", func() bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		entries = j.entries
		return len(entries) >= n
	})
	return entries
}

// requireExactly closes m, which delivers all its events, and checks their kinds.
func (j *journal) requireExactly(m *watchlock.Manager, want ...watchlock.EventKind) []journalEntry {
	j.fixture.Helper()
	j.fixture.requireNoError(m.Close())
	entries := j.awaitAtLeast(0)
	j.fixture.require(slices.Equal(kindsOf(entries), want), "got events %v, want %v", kindsOf(entries), want)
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

// origin is the moment that the event's Duration counts from.
func (e journalEntry) origin() time.Time { return e.Time.Add(-e.Duration) }

func TestEventsTellOfAWaitAndAHoldWithTheirDurations(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const wait, hold = 100 * time.Millisecond, 30 * time.Millisecond
		j := f.newJournal()
		m := f.newManager(j.option(), watchlock.WithPollInterval(wait/10))
		rival, mu := f.mustLock(f.newMutex()), m.Mutex(f.key)

		called := time.Now()
		waiting := f.startCall(func() error { return mu.Lock(context.WithValue(f.ctx, tagKey{}, "asker")) })
		f.sleep(wait) // through many polls, which are one wait
		waiting.requireBlocked()
		f.requireNoError(rival.Unlock(f.ctx))
		f.requireNoError(waiting.promptResult())
		token := mu.Lease().Token()
		f.sleep(hold)
		f.requireNoError(mu.Unlock(f.ctx))

		events := j.requireExactly(m, watchlock.EventWaiting, watchlock.EventAcquired, watchlock.EventReleased)
		for i, want := range []struct {
			token           string
			after, duration time.Duration
		}{{"", 0, 0}, {token, wait, wait}, {token, wait + hold, hold}} {
			e := events[i]
			f.require(e.Key == f.key && e.Token == want.token && e.tag == "asker" && e.Err == nil && e.Dropped == 0, "wrong event: %+v", e)
			f.requireTime("the time of "+string(e.Kind), e.Time, called.Add(want.after))
			f.require(e.Duration == want.duration, "the duration of %s is %v, want %v", e.Kind, e.Duration, want.duration)
		}
	})
}

func TestUncontendedHoldOfAnyKindIsTwoEvents(t *testing.T) {
	inBubble(t, func(f *fixture) {
		j := f.newJournal()
		m := f.newManager(j.option())
		work := func(context.Context) error { return nil }
		f.requireNoError(m.MultiMutex([]string{"given first", "another"}).Do(f.ctx, work))
		f.requireNoError(m.RWMutex("readers").RDo(f.ctx, work))
		f.requireNoError(m.Semaphore("permits", 2).Do(f.ctx, 2, work))
		mu := f.mustLock(m.Mutex("detached"))
		f.requireNoError(errorOf(mu.Detach(f.ctx)))
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrNotHeld) // which is no event

		keys := []string{"given first", "readers", "permits", "detached"}
		for i, e := range j.requireExactly(m, slices.Repeat([]watchlock.EventKind{watchlock.EventAcquired, watchlock.EventReleased}, len(keys))...) {
			f.require(e.Key == keys[i/2] && e.Err == nil, "wrong event for %q: %+v", keys[i/2], e)
		}
	})
}

func TestFailedAcquireIsReportedWithItsError(t *testing.T) {
	inBubble(t, func(f *fixture) {
		j := f.newJournal()
		m := f.newManager(j.option())
		f.mustLock(f.newMutex())
		f.requireErrorIs(m.Mutex(f.key).TryLock(f.ctx), watchlock.ErrLocked)

		ctx, cancel := context.WithCancel(f.ctx)
		called := time.Now()
		waiting := f.startCall(func() error { return m.Mutex(f.key).Lock(ctx) })
		f.awaitWaiters(f.key, 1)
		f.sleep(time.Second)
		cancel()
		f.requireErrorIs(waiting.promptResult(), context.Canceled)

		events := j.requireExactly(m, watchlock.EventAcquireFailed, watchlock.EventWaiting, watchlock.EventAcquireFailed)
		f.requireErrorIs(events[0].Err, watchlock.ErrLocked)
		f.requireErrorIs(events[2].Err, context.Canceled)
		f.requireTime("the origin of the failure", events[2].origin(), called)
		f.requireTime("the failure", events[2].Time, called.Add(time.Second))
	})
}

func TestLossIsReportedOnceWhoeverFindsIt(t *testing.T) {
	for finder, lifetime := range map[string]time.Duration{"renewal": shortTTL, "Unlock": time.Hour} {
		t.Run(finder, func(t *testing.T) {
			inBubble(t, func(f *fixture) {
				j := f.newJournal()
				m := f.newManager(j.option(), watchlock.WithTTL(lifetime))
				mu := f.mustLock(m.Mutex(f.key))
				locked, lease := time.Now(), mu.Lease()
				f.deleteKey(f.key)
				f.sleep(shortTTL / 10)
				if finder == "renewal" {
					j.awaitAtLeast(2)
				}
				f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrLost)

				for _, e := range j.requireExactly(m, watchlock.EventAcquired, watchlock.EventLost, watchlock.EventReleased)[1:] {
					f.requireErrorIs(e.Err, watchlock.ErrLost)
					f.require(e.Token == lease.Token(), "wrong token: %+v", e)
					f.requireTime("the origin of "+string(e.Kind), e.origin(), locked)
				}
			})
		})
	}
}

func TestFailedRenewalIsReportedSinceTheLastSuccess(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const lifetime, grace = 2 * shortTTL, shortTTL / 10
		j := f.newJournal()
		m, proxy := f.newProxiedManager(j.option(), watchlock.WithTTL(lifetime), watchlock.WithGrace(grace))
		mu := f.mustLock(m.Mutex(f.key))
		lease := mu.Lease()
		f.awaitRenewal(lease)
		lost := proxy.Lose(faultproxy.Request, extendSHA)
		f.await("a renewal is lost", lost.Sprung)
		lastSuccess := lease.Deadline().Add(grace - lifetime)

		e := j.awaitAtLeast(2)[1]
		f.require(e.Kind == watchlock.EventRenewalFailed && e.Token == lease.Token(), "wrong event: %+v", e)
		f.require(e.Err != nil && !errors.Is(e.Err, watchlock.ErrLost), "the event's error is %v", e.Err)
		f.requireTime("the origin of the failure", e.origin(), lastSuccess)
		f.requireNoError(mu.Unlock(f.ctx))
	})
}

func TestLockObserversAddToTheManagers(t *testing.T) {
	inBubble(t, func(f *fixture) {
		all, first, second := f.newJournal(), f.newJournal(), f.newJournal()
		m := f.newManager(all.option())
		a, b := m.Mutex("a", first.option()), m.Mutex("b", second.option())
		f.mustLock(a)
		f.requireNoError(f.mustLock(b).Unlock(f.ctx))
		all.requireExactly(m, watchlock.EventAcquired, watchlock.EventAcquired, watchlock.EventReleased)
		first.requireExactly(m, watchlock.EventAcquired)
		second.requireExactly(m, watchlock.EventAcquired, watchlock.EventReleased)
	})
}

func TestBlockedObserverDelaysNeitherRenewalNorLoss(t *testing.T) {
	inBubble(t, func(f *fixture) {
		j := f.newJournal()
		blocked, stopped, resume := blockedObserver()
		defer resume()
		m, proxy := f.newProxiedManager(blocked, j.option(), watchlock.WithTTL(shortTTL))
		mu := m.Mutex(f.key)
		f.requireNoError(f.startLock(mu).awaitResult())
		f.await("the observer is blocked", stopped)

		f.awaitRenewal(mu.Lease())
		proxy.Refuse(true)
		f.awaitLeaseEnd(mu.Lease(), watchlock.ErrLost)
		proxy.Refuse(false)
		f.requireErrorIs(f.startCall(func() error { return mu.Unlock(f.ctx) }).awaitResult(), watchlock.ErrLost)

		// Close waits for the events, which kept their order and their own times.
		closing := f.startCall(m.Close)
		f.sleep(time.Second)
		closing.requireBlocked()
		resumed := time.Now()
		resume()
		f.requireNoError(closing.awaitResult())
		events := slices.DeleteFunc(j.awaitAtLeast(0), func(e journalEntry) bool { return e.Kind == watchlock.EventRenewalFailed })
		want := []watchlock.EventKind{watchlock.EventAcquired, watchlock.EventLost, watchlock.EventReleased}
		f.require(slices.Equal(kindsOf(events), want), "got events %v, want %v", kindsOf(events), want)
		f.require(events[2].Time.Before(resumed), "an event has the time of its delivery")
	})
}

func TestNewestEventsAreDroppedAndCounted(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const kept, dropped = 4096, 10
		j := f.newJournal()
		blocked, stopped, resume := blockedObserver()
		defer resume()
		mu := f.newMutex(blocked, j.option())
		f.requireNoError(f.startLock(mu).awaitResult())
		f.await("the observer is blocked", stopped)

		emit := func(tag int) {
			f.requireErrorIs(mu.TryLock(context.WithValue(f.ctx, tagKey{}, tag)), watchlock.ErrLocked)
		}
		for i := range kept + dropped {
			emit(i)
		}
		resume()
		for i, e := range j.awaitAtLeast(1 + kept)[1:] {
			f.require(e.tag == i && i < kept && e.Dropped == 0, "event %d is %+v", i, e)
		}
		emit(-1)
		emit(-2)
		after := j.awaitAtLeast(1 + kept + 2)[1+kept:]
		f.require(after[0].tag == -1 && after[0].Dropped == dropped, "the event after %d drops is %+v", dropped, after[0])
		f.require(after[1].Dropped == 0, "the drops were counted again: %+v", after[1])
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
		observe(context.Background(), e)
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
	watchlock.SlogObserver(nil)(context.Background(), watchlock.Event{Kind: watchlock.EventLost, Key: "k"})
	if want := "ERROR watchlock lost key=k"; !bytes.Contains(out.Bytes(), []byte(want)) {
		t.Errorf("logged %q, want %q in it", &out, want)
	}
}

func TestRecoveryIsReportedOnceAfterEachRunOfFailures(t *testing.T) {
	test := func(f *fixture) {
		j := f.newJournal()
		m, proxies := f.newProxiedQuorum(j.option(), watchlock.WithTTL(12*time.Second))
		mu := m.MultiMutex([]string{"a", "b"})
		f.mustLockAndListen(mu)
		for range 2 {
			for _, down := range []bool{true, false} {
				for _, proxy := range proxies {
					proxy.Refuse(down)
				}
				f.sleep(6 * time.Second)
			}
		}
		f.requireNoError(mu.Unlock(f.ctx))
		f.requireNoError(m.Close())

		events := slices.CompactFunc(j.awaitAtLeast(0), func(a, b journalEntry) bool {
			return a.Kind == watchlock.EventRenewalFailed && b.Kind == a.Kind
		})
		want := []watchlock.EventKind{
			watchlock.EventAcquired, watchlock.EventRenewalFailed, watchlock.EventRenewalRecovered,
			watchlock.EventRenewalFailed, watchlock.EventRenewalRecovered, watchlock.EventReleased,
		}
		f.require(slices.Equal(kindsOf(events), want), "got events %v, want %v", kindsOf(events), want)
		f.requireNoError(events[2].Err)
		f.requireTime("the success before the failures", events[2].origin(), events[1].origin())
	}
	inBubble(t, test)
	inQuorumBubble(t, test)
}

func TestEveryEventHasItsLocksName(t *testing.T) {
	inBubble(t, func(f *fixture) {
		var logged bytes.Buffer
		j := f.newJournal()
		m := f.newManager(j.option(), watchlock.WithName("default"),
			watchlock.WithObserver(watchlock.SlogObserver(slog.New(slog.NewTextHandler(&logged, nil)))))
		for _, do := range f.doFuncs(m, watchlock.WithName("user"), watchlock.WithMaxHold(time.Second)) {
			f.requireErrorIs(do(f.ctx, untilCancelled), watchlock.ErrLost)
		}
		f.mustLock(m.Mutex("last"))
		f.requireNoError(m.Close())
		for _, e := range j.awaitAtLeast(13) {
			f.require(e.Name == map[string]string{f.key: "user", "last": "default"}[e.Key], "wrong event: %+v", e)
		}
		f.require(bytes.Count(logged.Bytes(), []byte(" name=user ")) == 4, "the losses were logged as:\n%s", &logged)
	})
}
