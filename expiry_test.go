package watchlock_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/scripts"
)

// These tests meet a key in its last millisecond, when setting its expiry deletes
// it in mid-script. They repeat, because the clock must tick at the right moment.

func TestUnlockAsTheMinimumHoldEndsLeavesNoKeyForEver(t *testing.T) {
	s := onRedis(t)
	m := s.manager(watchlock.WithMinHold(time.Millisecond))
	for i := range 3000 {
		s.ok(s.locked(m.Mutex(fmt.Sprint(i))).Unlock(s.ctx))
	}
	s.noKeysLeft()
}

// deadShares leaves n holders of a shared lock, who lapse a millisecond apart.
func (s *site) deadShares(key string, size, n int) {
	for i := range n {
		s.ok(s.redis.Eval(s.ctx, scripts.Acquire, []string{key}, fmt.Sprint("dead", i), 30+i, "size", size).Err())
	}
}

func TestWriterEntersAsTheLastDeadReaderLapses(t *testing.T) {
	s := onRedis(t)
	mu := s.mutex()
	for range 30 {
		s.deadShares(s.key, 0, 3)
		s.ok(mu.Do(s.ctx, func(context.Context) error { return nil }))
	}
}

func TestNoPermitLeaksAsTheLastDeadHolderLapses(t *testing.T) {
	s := onRedis(t)
	sem := s.manager().Semaphore(s.key, 2)
	for range 40 {
		s.deadShares(s.key, 2, 2)
		first := s.held(sem.Acquire(s.ctx, 1))
		second := s.held(sem.Acquire(s.ctx, 1))
		s.ok(first.Release(s.ctx))
		s.ok(second.Release(s.ctx))
	}
}
