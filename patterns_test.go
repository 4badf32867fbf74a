package watchlock_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
)

func minHoldRunsACronJobOnce(s *site) {
	runs := 0
	job := func(context.Context) error { runs++; return nil }
	s.ok(s.mutex(watchlock.WithMinHold(never)).TryDo(s.ctx, job))
	for range 2 {
		s.is(s.mutex(watchlock.WithMinHold(never)).TryDo(s.ctx, job), watchlock.ErrLocked)
	}
	s.assert(runs == 1, "the job ran %d times", runs)
	s.assert(s.inspect(s.key).Holders[0].Status == watchlock.StatusCooling, "the key is not cooling")

	// After the minimum the key frees, however long the TTL was.
	const minimum = 300 * time.Millisecond
	mu := s.manager().Mutex(s.key+":short", watchlock.WithTTL(never), watchlock.WithMinHold(minimum))
	began := time.Now()
	s.ok(mu.Do(s.ctx, job))
	s.locked(mu)
	s.assert(time.Since(began) >= minimum, "the key was free after %v", time.Since(began))
}

func minHoldSurvivesRenewalAndCrash(s *site) {
	m := s.manager(watchlock.WithTTL(ttl), watchlock.WithMinHold(never))
	keys := []string{s.key + ":a", s.key + ":b"}
	s.renewed(s.locked(m.Mutex(s.key)).Lease())
	s.locked(m.MultiMutex(keys))
	s.ok(m.Close())
	for _, key := range append(keys, s.key) {
		lasting := 0
		for _, store := range s.stores {
			if store.PTTL(s.ctx, key).Val() > never/2 {
				lasting++
			}
		}
		s.assert(lasting > len(s.stores)/2, "%s would not last its minimum hold", key)
	}
}

func maxHoldEndsAHungHolder(s *site) {
	const maximum = ttl / 2
	began := time.Now()
	hung := s.locked(s.mutex(watchlock.WithTTL(ttl), watchlock.WithMaxHold(maximum)))
	latest := time.Now().Add(maximum)
	s.ends(hung.Lease(), watchlock.ErrLost)
	s.says(context.Cause(hung.Lease().Context()), "maximum hold")
	s.assert(time.Since(began) >= maximum && !hung.Lease().Deadline().After(latest), "the lease did not end at its maximum")
	s.locked(s.mutex()) // so renewal has stopped
	s.is(hung.Unlock(s.ctx), watchlock.ErrLost)
}

func leadContendsAgainAfterLoss(s *site) {
	finished := errors.New("finished")
	terms := 0
	err := s.mutex(watchlock.WithTTL(ttl)).Lead(s.ctx, func(ctx context.Context) error {
		if terms++; terms == 2 {
			return finished
		}
		s.erase(s.key)
		s.await("the leader is told", ctx.Done())
		return ctx.Err()
	})
	s.is(err, finished)
	s.assert(terms == 2 && !errors.Is(err, watchlock.ErrLost), "after %d terms Lead returned %v", terms, err)
	s.free(s.key)
}

func leadEndsWithItsContext(s *site) {
	ctx, cancel := context.WithCancel(s.ctx)
	leader, follower := s.mutex(), s.mutex()
	s.is(leader.Lead(ctx, func(ctx context.Context) error {
		waiting := s.start(func() error {
			return follower.Lead(context.WithoutCancel(ctx), func(context.Context) error { return nil })
		})
		waiting.blocked()
		s.Cleanup(func() { s.ok(waiting.result()) })
		cancel()
		return ctx.Err()
	}), context.Canceled)
	s.is(leader.Lead(ctx, func(context.Context) error { return nil }), context.Canceled)
}

func TestLeadOutlastsAnOutage(t *testing.T) {
	onEachServer(t, func(s *site) {
		failures := make(chan struct{}, 100)
		m, proxy := s.proxied(watchlock.WithTTL(ttl), watchlock.WithObserver(func(_ context.Context, e watchlock.Event) {
			if e.Kind == watchlock.EventAcquireFailed {
				failures <- struct{}{}
			}
		}))
		proxy.Refuse(true)
		leading := s.start(func() error { return m.Mutex(s.key).Lead(s.ctx, func(context.Context) error { return nil }) })
		s.await("a Lock has given up", failures)
		proxy.Refuse(false)
		s.ok(leading.result())
	})
}

func ticketWorksOnce(s *site) {
	keys := []string{s.key, s.key + ":second"}
	first := s.locked(s.manager().MultiMutex(keys))
	lease := first.Lease()
	ticket, err := first.Detach(s.ctx)
	s.ok(err)
	s.ends(lease, watchlock.ErrNotHeld)
	s.is(first.Unlock(s.ctx), watchlock.ErrNotHeld)
	s.is(s.manager().Release(s.ctx, s.key, lease.Token()), watchlock.ErrNotHeld)
	s.assert(s.inspect(s.key).Holders[0].Status == watchlock.StatusDetached, "the key is not detached")
	s.says(s.mutex().Resume(s.ctx, ticket), "other keys")

	second := s.manager(watchlock.WithTTL(ttl)).MultiMutex(keys)
	s.ok(second.Resume(s.ctx, ticket))
	s.is(first.Resume(s.ctx, ticket), watchlock.ErrNotHeld)
	s.renewed(second.Lease())
	s.busy()
	s.ok(second.Unlock(s.ctx))
	s.is(second.Resume(s.ctx, ticket), watchlock.ErrNotHeld)
	s.locked(first)
}

func ticketCarriesTheMinimumHold(s *site) {
	var ticket string
	first, second := s.mutex(watchlock.WithMinHold(never)), s.mutex()
	s.ok(first.Do(s.ctx, func(ctx context.Context) (err error) {
		ticket, err = first.Detach(ctx)
		return err
	}))
	s.ok(second.Resume(s.ctx, ticket))
	s.ok(second.Unlock(s.ctx))
	s.busy()
}

func liveTokenCannotBeResumed(s *site) {
	const token = "live"
	tokens := 0
	m := s.manager(watchlock.WithTokenFunc(func() string { tokens++; return token + strings.Repeat("!", tokens-1) }))
	mu := s.locked(m.Mutex(s.key))
	s.is(s.mutex().Resume(s.ctx, token), watchlock.ErrNotHeld)

	// Nor through a well-formed ticket, once the token is live again.
	ticket, err := mu.Detach(s.ctx)
	s.ok(err)
	s.ok(m.Close()) // so that no request is still on its way to a quorum's minority
	for _, store := range s.stores {
		s.ok(store.Set(s.ctx, s.key, token, never).Err())
	}
	s.is(s.mutex().Resume(s.ctx, ticket), watchlock.ErrNotHeld)
	s.assert(s.redis.Get(s.ctx, s.key).Val() == token, "the live token was replaced")
}
