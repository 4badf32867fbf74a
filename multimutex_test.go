package watchlock_test

import (
	"context"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/keyname"
)

// threeKeys are in sorted order, and in different slots of a cluster.
func (s *site) threeKeys() (a, b, c string) { return "{a}" + s.key, "{b}" + s.key, "{c}" + s.key }

func multiMutexTakesAllOrNone(s *site) {
	a, b, c := s.threeKeys()
	m := s.manager()
	blocker := s.locked(s.manager().Mutex(c))
	mu := m.MultiMutex([]string{b, c, a, b})
	s.is(mu.TryLock(s.ctx), watchlock.ErrLocked)
	if !s.quorum { // where a late grant is cleaned up in the background
		s.free(a)
		s.free(b)
	}

	s.ok(blocker.Unlock(s.ctx))
	s.assert(s.locked(mu).Lease().Key() == b, "the lease's key is not the first given")
	for _, key := range []string{a, b, c} {
		s.is(m.Mutex(key).TryLock(s.ctx), watchlock.ErrLocked)
	}
	s.ok(mu.Unlock(s.ctx))
	s.locked(m.MultiMutex([]string{a, b, c}, watchlock.WithTTL(never)))
}

func multiMutexNeverDeadlocks(s *site) {
	a, b, c := s.threeKeys()
	room := &occupancy{limit: 1} // any two of the sets overlap
	var turns []func() error
	for _, keys := range [][]string{{a, b}, {b, c}, {c, a}, {c, b, a, c}} {
		mu := s.manager().MultiMutex(keys, watchlock.WithPollInterval(50*time.Millisecond))
		turns = append(turns, func() error { return mu.Do(s.ctx, room.visit(1)) })
	}
	s.repeatedly(turns...)
}

func multiMutexIsLostWithAnyKey(s *site) {
	a, b, c := s.threeKeys()
	mu := s.locked(s.manager().MultiMutex([]string{a, b, c}, watchlock.WithTTL(ttl)))
	s.renewed(mu.Lease())
	s.erase(b)
	s.ends(mu.Lease(), watchlock.ErrLost)
	s.is(mu.Unlock(s.ctx), watchlock.ErrLost)
	s.eventually("the other keys are free", func() bool {
		return s.inspect(a).Kind == watchlock.KindFree && s.inspect(c).Kind == watchlock.KindFree
	})
}

func multiMutexFenceOutranksAndIsWrittenBack(s *site) {
	a, b, c := s.threeKeys()
	ahead := time.Now().Add(never).UnixMicro()
	s.ok(s.redis.Set(s.ctx, keyname.Fence(b), ahead, never).Err())
	m := s.manager(watchlock.WithFencing())
	mu := s.locked(m.MultiMutex([]string{a, b, c}))
	fence := mu.Lease().Fence()
	s.assert(fence == ahead+1, "the fence is %d, want %d", fence, ahead+1)
	s.ok(mu.Unlock(s.ctx))
	for _, key := range []string{a, b, c} {
		next := s.locked(m.Mutex(key)).Lease().Fence()
		s.assert(next > fence, "the next fence of %s is %d, after %d", key, next, fence)
	}
}

func multiMutexStartsOverIfAKeyIsLostWhileItWaits(s *site) {
	a, b, _ := s.threeKeys()
	blocker := s.locked(s.manager().Mutex(b))
	mu := s.manager().MultiMutex([]string{a, b}, watchlock.WithTTL(ttl))
	waiting := s.startLock(mu)
	s.queued(b, 1)
	s.ok(s.redis.Set(s.ctx, a, "an intruder", never).Err())
	s.queued(a, 1)
	s.ok(blocker.Unlock(s.ctx))
	waiting.blocked()

	s.erase(a)
	s.ok(waiting.result())
	s.ok(context.Cause(mu.Lease().Context()))
	s.ok(mu.Unlock(s.ctx))
}
