package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
	"github.com/watchlock/watchlock/internal/keyname"
)

func TestAcquireWhoseReplyIsLostSucceeds(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		tokens := 0
		m, proxy := f.newProxiedManager(watchlock.WithTokenFunc(func() string { tokens++; return fmt.Sprint(tokens) }))
		mu := m.Mutex(f.key)
		lost := proxy.Lose(faultproxy.Reply, acquireSHA)
		f.requireNoError(mu.TryLock(f.ctx))
		f.await("a reply was lost", lost.Sprung)
		f.require(f.redis.Get(f.ctx, f.key).Val() == "1", "the key does not hold the first token")
		f.requireNoError(mu.Unlock(f.ctx))
	})
}

func TestReleaseWhoseReplyIsLostSucceeds(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		mu, next := f.mustLock(m.Mutex(f.key)), f.newMutex()
		waiting := f.startLock(next)
		f.awaitWaiters(f.key, 1)
		lost := proxy.Lose(faultproxy.Reply, releaseSHA)
		f.requireNoError(mu.Unlock(f.ctx))
		f.await("a reply was lost", lost.Sprung)
		f.requireNoError(waiting.awaitResult())
		f.requireNoError(next.Unlock(f.ctx))
	})
}

func TestLockCancelledInFlightReturnsAtOnceAndLeavesNothing(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		for _, stuck := range []faultproxy.Target{faultproxy.Request, faultproxy.Reply} {
			trap := proxy.Hold(stuck, acquireSHA)
			ctx, cancel := context.WithCancel(f.ctx)
			locking := f.startCall(func() error { return m.Mutex(f.key).Lock(ctx) })
			f.await("the acquire is in flight", trap.Sprung)
			releases := proxy.Counter(releaseSHA)
			cancel()
			f.requireErrorIs(locking.promptResult(), context.Canceled)
			f.eventually("a first release has overtaken the acquire", func() bool { return releases() > 0 })
			trap.Release()
			f.settle() // so the acquire has landed
			f.awaitNoKeys()
		}
	})
}

func TestAcquireThatLandsAfterItsTimeoutIsStillCleanedUp(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(watchlock.WithTTL(time.Hour), watchlock.WithFencing())
		late := proxy.Hold(faultproxy.Request, acquireSHA)
		mu := f.mustLock(m.Mutex(f.key)) // by a second request
		f.requireNoError(mu.Unlock(f.ctx))
		fence := f.redis.Get(f.ctx, keyname.Fence(f.key)).Val()
		late.Release()
		f.promptly("the first request lands", func() bool { return f.redis.Get(f.ctx, keyname.Fence(f.key)).Val() != fence })
		f.eventually("its key is released", func() bool { return f.redis.Exists(f.ctx, f.key).Val() == 0 })
	})
}

func TestLockRidesOutAnOutageForOneTTL(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager()
		proxy.Refuse(true)
		f.requireErrorIs(m.Mutex(f.key).TryLock(f.ctx), syscall.ECONNREFUSED)
		began := time.Now()
		err := m.Mutex(f.key, watchlock.WithTTL(shortTTL)).Lock(f.ctx)
		f.requireErrorIs(err, syscall.ECONNREFUSED)
		f.require(time.Since(began) >= shortTTL && !errors.Is(err, context.DeadlineExceeded), "after %v: %v", time.Since(began), err)

		waiting := f.startLock(m.Mutex(f.key))
		f.sleep(shortTTL)
		waiting.requireBlocked()
		proxy.Refuse(false)
		f.requireNoError(waiting.awaitResult())
	})
}

func TestUnlockReturnsWhenRedisIsSilentAndReleasesLater(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, proxy := f.newProxiedManager(withoutPolling...)
		mu := f.mustLock(m.Mutex(f.key))
		proxy.Blackhole(true)
		began := time.Now()
		f.requireErrorContains(mu.Unlock(f.ctx), "no answer")
		f.requireElapsed(began, 5*time.Second)
		f.requireErrorIs(mu.Unlock(f.ctx), watchlock.ErrNotHeld)
		proxy.Blackhole(false)
		f.awaitNoKeys()
	})
}

func TestWaitsAreBoundedEvenIfTheClientHasNoTimeouts(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		proxy, options := f.newProxy(0)
		options.ReadTimeout, options.WriteTimeout = -1, -1
		client := f.newClient(options)
		m := watchlock.New(client, watchlock.WithTTL(shortTTL/2))
		f.requireNoError(client.Ping(f.ctx).Err())
		proxy.Blackhole(true)
		f.require(m.Mutex(f.key).Lock(f.ctx) != nil, "locked through a black hole")
		f.requireNoError(f.ctx.Err()) // so Lock gave up by itself
		f.requireNoError(m.Close())
		f.require(client.Options().ReadTimeout == 0, "the client was reconfigured")
	})
}

func TestErrorsThatWillNotPassReturnAtOnce(t *testing.T) {
	onRedis(t, func(f *fixture) {
		f.requireNoError(f.redis.Do(f.ctx, "acl", "setuser", "limited", "on", ">secret", "~elsewhere:*", "+@all").Err())
		for want, password := range map[string]string{"WRONGPASS": "wrong", "NOPERM": "secret"} {
			client := redis.NewClient(&redis.Options{Addr: f.servers[0].addr, Username: "limited", Password: password})
			m := watchlock.New(client, withoutPolling...) // so only an immediate return ends Lock
			f.requireErrorContains(m.Mutex(f.key).Lock(f.ctx), want)
			f.requireErrorContains(m.Mutex(f.key).Lead(f.ctx, func(context.Context) error { return nil }), want)
			f.requireNoError(client.Close())
			f.requireErrorIs(m.Mutex(f.key).Lock(f.ctx), redis.ErrClosed)
			f.requireNoError(m.Close())
		}
	})
}

func TestEverythingWorksAfterScriptFlush(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		mu := f.newMutex(watchlock.WithTTL(shortTTL))
		for range 2 {
			f.mustLock(mu)
			f.requireNoError(f.redis.ScriptFlush(f.ctx).Err())
			f.awaitRenewal(mu.Lease())
			f.requireNoError(f.redis.ScriptFlush(f.ctx).Err())
			f.requireNoError(mu.Unlock(f.ctx))
		}
	})
}

func TestConcurrentCallsShareScriptCallsAndOneBadKeyFailsAlone(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		const locks = 200
		f.requireNoError(f.redis.Set(f.ctx, keyname.Queue("bad"), "not a queue", 0).Err())
		m, proxy := f.newProxiedManager(watchlock.WithTTL(3 * shortTTL))
		proxy.Delay(20 * time.Millisecond)
		leases := make([]*watchlock.Lease, locks)
		var group errgroup.Group
		var bad error
		for i := range locks {
			group.Go(func() error {
				if i == locks/2 {
					bad = m.Mutex("bad").Lock(f.ctx)
				}
				return nil
			})
			group.Go(func() error {
				mu := m.Mutex(fmt.Sprint("good:", i))
				defer func() { leases[i] = mu.Lease() }()
				return mu.Lock(f.ctx)
			})
		}
		f.requireNoError(group.Wait())
		f.requireErrorContains(bad, "WRONGTYPE")

		renewals := proxy.Counter(extendSHA)
		f.awaitRenewal(leases[0])
		f.require(renewals() < locks/4, "%d script calls renewed %d locks", renewals(), locks)
		releases := proxy.Counter(releaseSHA)
		for _, lease := range leases {
			group.Go(func() error { return lease.Release(f.ctx) })
		}
		f.requireNoError(group.Wait())
		f.require(releases() < locks/4, "%d script calls released %d locks", releases(), locks)
	})
}

// validFor makes a lease last for d, on a key that stays until it is released.
// Its requests are given far longer than a short d to be answered in.
func validFor(d time.Duration) []watchlock.Option {
	return []watchlock.Option{watchlock.WithTTL(time.Hour), watchlock.WithGrace(time.Hour - d), watchlock.WithoutRenewal()}
}

func TestAcquireAnsweredAfterItsValidityIsNotALock(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const validity = 100 * time.Millisecond
		m, proxy := f.newProxiedManager(validFor(validity)...)
		mu := m.Mutex(f.key)
		granted := proxy.Hold(faultproxy.Reply, acquireSHA)
		trying := f.startCall(func() error { return mu.TryLock(f.ctx) })
		f.await("the key is granted", granted.Sprung)
		f.requireNoError(f.redis.Set(f.ctx, f.key, "rival", time.Hour).Err()) // as if it had expired, and been taken
		f.sleep(validity)
		granted.Release()

		f.requireErrorIs(trying.awaitResult(), watchlock.ErrLocked)
		f.requireErrorIs(context.Cause(mu.Lease().Context()), watchlock.ErrNotHeld)
		f.requireNoError(m.Close()) // so the rollback has finished
		f.require(f.redis.Get(f.ctx, f.key).Val() == "rival", "the rival's key was touched")
	})
}

func TestLockAnsweredAfterItsValidityAsksAgain(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const validity = 300 * time.Millisecond
		m, proxy := f.newProxiedManager(validFor(validity)...)
		mu := m.Mutex(f.key)
		asked := proxy.Counter(acquireSHA)
		granted := proxy.Hold(faultproxy.Reply, acquireSHA)
		locking := f.startLock(mu)
		f.await("the key is granted", granted.Sprung)
		f.sleep(validity)
		granted.Release()

		f.requireNoError(locking.awaitResult())
		f.require(asked() > 1, "the late answer was taken for a lock")
		f.require(f.redis.Get(f.ctx, f.key).Val() == mu.Lease().Token(), "the key does not hold the lease's token")
	})
}

func TestAcquireThatIsAlwaysAnsweredLateSaysSoAndLeavesNothing(t *testing.T) {
	inBubble(t, func(f *fixture) {
		const validity = 20 * time.Millisecond
		m, proxy := f.newProxiedManager(validFor(validity)...)
		proxy.Delay(validity)
		f.requireErrorContains(m.Mutex(f.key).TryDo(f.ctx, f.mustNotRun), "too late")
		f.awaitNoKeys()
	})
}

func TestUnlockReturnsWhileAHookOfTheClientBlocks(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, hook := f.newManagerWithBlockingHook(releaseSHA)
		defer close(hook.open)
		mu := f.mustLock(m.Mutex(f.key, watchlock.WithTTL(shortTTL)))
		began := time.Now()
		f.requireErrorContains(f.startCall(func() error { return mu.Unlock(f.ctx) }).awaitResult(), "no answer")
		f.requireElapsed(began, shortTTL)
	})
}

// A blockingHook holds up the pipelines that call one script, until open is closed.
// That is inside the client, where no timeout reaches them.
type blockingHook struct {
	script  string
	blocked atomic.Int32
	open    chan struct{}
}

func (f *fixture) newManagerWithBlockingHook(script string) (*watchlock.Manager, *blockingHook) {
	client, hook := f.newClients()[0], &blockingHook{script: script, open: make(chan struct{})}
	client.AddHook(hook)
	return f.closeAtEnd(watchlock.New(clientWrapper{client})), hook // wrapped, or renewals would get round the hook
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
