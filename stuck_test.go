package watchlock_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

// These tests hold requests up inside the client, where no timeout reaches them.

func TestUnlockReturnsWhileAHookOfTheClientBlocks(t *testing.T) {
	onEachServer(t, func(s *site) {
		m, hook := s.blocking(releaseCall)
		defer close(hook.open)
		mu := s.locked(m.Mutex(s.key, watchlock.WithTTL(ttl)))
		time.Sleep(50 * time.Millisecond) // so that the release travels alone
		s.says(s.start(func() error { return mu.Unlock(s.ctx) }).result(), "no answer")
	})
}

func TestRenewalThatWaitedItsTurnGivesAWholeLease(t *testing.T) {
	const longTTL, grace, maxBatches = 9 * time.Second, time.Second, 5
	s := onRedis(t)
	m, hook := s.blocking(extendCall)
	lease := s.locked(m.Mutex(s.key, watchlock.WithTTL(longTTL), watchlock.WithGrace(grace))).Lease()
	renewalIsQueued := time.After(longTTL/3 + 300*time.Millisecond)
	others := 0
	s.eventually("no more renewals can leave", func() bool {
		others++
		_ = m.Mutex(fmt.Sprint(others), watchlock.WithTTL(100*time.Millisecond)).TryLock(s.ctx) // only its renewals matter
		return hook.blocked.Load() >= maxBatches
	})
	<-renewalIsQueued

	before, opened := lease.Deadline(), time.Now()
	close(hook.open)
	s.eventually("the lease is renewed", func() bool { return lease.Deadline().After(before) })
	short := opened.Add(longTTL - grace).Sub(lease.Deadline())
	s.assert(short <= 0, "the lease is %v short", short)
}

// A blockingHook holds up the pipelines that call one script, until open is closed.
type blockingHook struct {
	script  string
	blocked atomic.Int32
	open    chan struct{}
}

func (s *site) blocking(script string) (*watchlock.Manager, *blockingHook) {
	client, hook := s.clients()[0], &blockingHook{script: script, open: make(chan struct{})}
	client.AddHook(hook)
	return s.closeAtEnd(watchlock.New(client)), hook
}

func (*blockingHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (*blockingHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (h *blockingHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if args := cmds[0].Args(); len(args) > 1 && args[1] == h.script {
			h.blocked.Add(1)
			<-h.open
		}
		return next(ctx, cmds)
	}
}
