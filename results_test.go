package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

// An errorReply is an error as Redis would send it.
type errorReply string

func (e errorReply) Error() string { return string(e) }
func (errorReply) RedisError()     {}

const busyReply = errorReply("BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.")

// A forgery decides what becomes of a client's nth script call since it was set. It may
// call run to let the server have the call. It returns the reply, or nil to leave the true one.
type forgery func(n int64, run func()) (reply any)

// A forger is a hook that gives a client replies which no healthy server would.
type forger struct {
	forge atomic.Pointer[forgery]
	calls atomic.Int64
}

func (*forger) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (*forger) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (g *forger) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) (err error) {
		forge := g.forge.Load()
		if forge == nil || *forge == nil || !strings.HasPrefix(cmds[0].Name(), "eval") {
			return next(ctx, cmds)
		}
		reply := (*forge)(g.calls.Add(1), func() { err = next(ctx, cmds) })
		for _, cmd := range cmds {
			if failure, ok := reply.(error); ok {
				cmd.SetErr(failure)
			} else if reply != nil {
				cmd.(interface{ SetVal(any) }).SetVal(reply)
			}
		}
		return err
	}
}

// newForgedManager returns a Manager, and a function that sets the forgery for all its servers, or ends it with nil.
func (f *fixture) newForgedManager(opts ...watchlock.Option) (*watchlock.Manager, func(forgery)) {
	var clients []redis.UniversalClient
	var forgers []*forger
	for i := range f.servers {
		_, options := f.newProxy(i)
		client, g := f.newClient(options), new(forger)
		client.AddHook(g)
		clients, forgers = append(clients, client), append(forgers, g)
	}
	set := func(forge forgery) {
		f.settle()
		for _, g := range forgers {
			g.calls.Store(0)
			g.forge.Store(&forge)
		}
	}
	m := f.newManagerOn(clients, opts...)
	f.Cleanup(func() { set(nil) })
	return m, set
}

// replyingFor gives reply to every call for the next d, and runs none of them.
func replyingFor(d time.Duration, reply any) forgery {
	until := time.Now().Add(d)
	return func(_ int64, run func()) any {
		if time.Now().Before(until) {
			return reply
		}
		run()
		return nil
	}
}

// stallingFor keeps every call from the server for the next d.
func stallingFor(d time.Duration) forgery {
	until := time.Now().Add(d)
	return func(_ int64, run func()) any {
		time.Sleep(time.Until(until))
		run()
		return nil
	}
}

// losingReplies runs every call, and breaks the connection for those from first to last.
func losingReplies(first, last int64, lost *atomic.Bool) forgery {
	return func(n int64, run func()) any {
		if run(); n < first || n > last {
			return nil
		}
		lost.Store(true)
		return io.ErrUnexpectedEOF
	}
}

// A lockKind waits for one kind of hold.
type lockKind func(ctx context.Context, m *watchlock.Manager, key string, opts ...watchlock.Option) (*watchlock.Lease, error)

func asMutex(ctx context.Context, m *watchlock.Manager, key string, opts ...watchlock.Option) (*watchlock.Lease, error) {
	mu := m.Mutex(key, opts...)
	err := mu.Lock(ctx)
	return mu.Lease(), err
}

func asReader(ctx context.Context, m *watchlock.Manager, key string, opts ...watchlock.Option) (*watchlock.Lease, error) {
	return m.RWMutex(key, opts...).RLock(ctx)
}

// asPermits takes n permits of three.
func asPermits(n int) lockKind {
	return func(ctx context.Context, m *watchlock.Manager, key string, opts ...watchlock.Option) (*watchlock.Lease, error) {
		return m.Semaphore(key, 3, opts...).Acquire(ctx, n)
	}
}

// forEachQueuedKind runs test in a bubble for each kind of hold on one server.
func forEachQueuedKind(t *testing.T, test func(*fixture, lockKind)) {
	for name, kind := range map[string]lockKind{"mutex": asMutex, "reader": asReader, "permits": asPermits(2)} {
		t.Run(name, func(t *testing.T) { inBubble(t, func(f *fixture) { test(f, kind) }) })
	}
}

// forEachKindOfHold adds a mutex on a quorum.
func forEachKindOfHold(t *testing.T, test func(*fixture, lockKind)) {
	forEachQueuedKind(t, test)
	inQuorumBubble(t, func(f *fixture) { test(f, asMutex) })
}

// An operatorCall is Manager.Release or Manager.Revoke.
type operatorCall struct {
	run    func(m *watchlock.Manager, ctx context.Context, key, token string) error
	leaves []watchlock.Status // of a lone holder
}

func forEachOperatorCall(t *testing.T, test func(*testing.T, operatorCall)) {
	t.Run("Release", func(t *testing.T) { test(t, operatorCall{run: (*watchlock.Manager).Release}) })
	t.Run("Revoke", func(t *testing.T) {
		test(t, operatorCall{(*watchlock.Manager).Revoke, []watchlock.Status{watchlock.StatusRevoked}})
	})
}

func (f *fixture) requireHolderStatuses(key string, want ...watchlock.Status) {
	f.Helper()
	f.settle()
	var got []watchlock.Status
	for _, holder := range f.inspect(key).Holders {
		got = append(got, holder.Status)
	}
	f.require(slices.Equal(got, want), "the holders are %q, want %q", got, want)
}

// forEachHoldUp gives test each way of holding up the last call of a hold until its key has expired.
// The hold must have the options, and holdUp sleeps until just before its deadline.
func forEachHoldUp(t *testing.T, test func(t *testing.T, opts []watchlock.Option, holdUp func(*watchlock.Lease) forgery)) {
	const beyondTheGrace = 600 * time.Millisecond
	for name, fault := range map[string]func(time.Duration) forgery{
		"BUSY":  func(d time.Duration) forgery { return replyingFor(d, busyReply) },
		"stall": stallingFor,
	} {
		t.Run(name, func(t *testing.T) {
			test(t, []watchlock.Option{watchlock.WithTTL(4 * time.Second), watchlock.WithoutRenewal()}, func(lease *watchlock.Lease) forgery {
				time.Sleep(time.Until(lease.Deadline()) - time.Millisecond)
				return fault(beyondTheGrace)
			})
		})
	}
}

func TestUnlockThatIsHeldUpPastTheExpiryIsNoLoss(t *testing.T) {
	forEachHoldUp(t, func(t *testing.T, opts []watchlock.Option, holdUp func(*watchlock.Lease) forgery) {
		forEachKindOfHold(t, func(f *fixture, acquire lockKind) {
			m, forge := f.newForgedManager(opts...)
			lease := f.mustAcquire(acquire(f.ctx, m, f.key))
			forge(holdUp(lease))
			f.requireNoError(lease.Release(f.ctx))
			f.requireKeyFree(f.key)
		})
	})
}

func TestDetachThatIsHeldUpPastTheExpiryIsAnOutageAndNoLoss(t *testing.T) {
	forEachHoldUp(t, func(t *testing.T, opts []watchlock.Option, holdUp func(*watchlock.Lease) forgery) {
		test := func(f *fixture) {
			m, forge := f.newForgedManager(opts...)
			mu := f.mustLock(m.Mutex(f.key))
			forge(holdUp(mu.Lease()))
			ticket, err := mu.Detach(f.ctx)
			f.require(ticket == "" && !errors.Is(err, watchlock.ErrLost), "got the ticket %q and the error %v", ticket, err)
			f.requireErrorIs(err, watchlock.ErrUnavailable)
		}
		inBubble(t, test)
		inQuorumBubble(t, test)
	})
}

func TestUnlockThatIsHeldUpBrieflyStillReportsALoss(t *testing.T) {
	forEachKindOfHold(t, func(f *fixture, acquire lockKind) {
		m, forge := f.newForgedManager()
		lease := f.mustAcquire(acquire(f.ctx, m, f.key))
		f.deleteKey(f.key)
		forge(replyingFor(time.Second, busyReply))
		f.requireErrorIs(lease.Release(f.ctx), watchlock.ErrLost)
	})
}

func TestOperatorIsToldTheTruthWhicheverReplyIsLost(t *testing.T) {
	forEachOperatorCall(t, func(t *testing.T, op operatorCall) {
		forEachKindOfHold(t, func(f *fixture, acquire lockKind) {
			holders := f.newManager()
			operator, forge := f.newForgedManager()
			for n := int64(1); ; n++ {
				var lost atomic.Bool
				key := fmt.Sprint(f.key, n)
				lease := f.mustAcquire(acquire(f.ctx, holders, key))

				forge(losingReplies(n, n, &lost))
				f.requireErrorIs(op.run(operator, f.ctx, key, "made up"), watchlock.ErrNotHeld)
				f.requireHolderStatuses(key, watchlock.StatusHolding)

				forge(losingReplies(n, n, &lost))
				f.requireNoError(op.run(operator, f.ctx, key, lease.Token()))
				f.requireHolderStatuses(key, op.leaves...)
				if !lost.Load() { // the call has fewer than n replies
					f.require(n > 1, "no reply was ever lost")
					return
				}
			}
		})
	})
}

func TestOperatorIsToldWhenTheTruthCannotBeKnown(t *testing.T) {
	forEachOperatorCall(t, func(t *testing.T, op operatorCall) {
		forEachKindOfHold(t, func(f *fixture, acquire lockKind) {
			lease := f.mustAcquire(acquire(f.ctx, f.newManager(), f.key))
			operator, forge := f.newForgedManager()
			forge(losingReplies(1, 1000, new(atomic.Bool)))
			f.requireErrorIs(op.run(operator, f.ctx, f.key, "made up"), watchlock.ErrUnavailable)

			forge(losingReplies(2, 1000, new(atomic.Bool)))
			err := op.run(operator, f.ctx, f.key, lease.Token())
			f.requireErrorIs(err, watchlock.ErrUnavailable)
			f.requireErrorContains(err, "may have")
		})
	})
}

func TestOperatorCallWithAWaitersTokenIsRefusedAndChangesNothing(t *testing.T) {
	forEachOperatorCall(t, func(t *testing.T, op operatorCall) {
		forEachQueuedKind(t, func(f *fixture, acquire lockKind) {
			holder := f.mustLock(f.newMutex(withoutPolling...))
			m := f.newManager(withoutPolling...)
			first := f.startCall(func() error { return errorOf(acquire(f.ctx, m, f.key)) })
			second := f.startLock(f.newMutex(withoutPolling...))
			before := f.inspect(f.key).Waiters
			f.require(len(before) == 2, "the waiters are %+v", before)

			f.requireErrorIs(op.run(f.newManager(), f.ctx, f.key, before[0].Token), watchlock.ErrNotHeld)
			after := f.inspect(f.key).Waiters
			f.require(slices.Equal(after, before), "the waiters are %+v, and were %+v", after, before)
			f.requireNoError(holder.Unlock(f.ctx))
			f.requireNoError(first.promptResult())
			second.requireBlocked()
		})
	})
}

func TestOperatorsOwnTTLNeedNotCoverARoundTrip(t *testing.T) {
	forEachOperatorCall(t, func(t *testing.T, op operatorCall) {
		forEachKindOfHold(t, func(f *fixture, acquire lockKind) {
			lease := f.mustAcquire(acquire(f.ctx, f.newManager(), f.key))
			operator, proxies := f.newProxiedQuorum(watchlock.WithTTL(100 * time.Millisecond))
			for _, proxy := range proxies {
				proxy.Delay(50 * time.Millisecond)
			}
			f.requireNoError(op.run(operator, f.ctx, f.key, lease.Token()))
			f.requireHolderStatuses(f.key, op.leaves...)
		})
	})
}

// forEachMisshapenReply runs test on one server and on a quorum, with each of some replies that no script gives.
func forEachMisshapenReply(t *testing.T, test func(f *fixture, reply any)) {
	for _, reply := range []any{"0", int64(2), false, []any{}, []any{int64(0)}, []any{int64(0), "soon", int64(0)}, redis.Nil} {
		t.Run(fmt.Sprintf("%T %v", reply, reply), func(t *testing.T) {
			inBubble(t, func(f *fixture) { test(f, reply) })
			inQuorumBubble(t, func(f *fixture) { test(f, reply) })
		})
	}
}

func TestMisshapenReplyIsAnErrorAndNeverARefusal(t *testing.T) {
	forEachMisshapenReply(t, func(f *fixture, reply any) {
		m, forge := f.newForgedManager(watchlock.WithTTL(shortTTL))
		ticket, err := f.mustLock(m.Mutex("resumed")).Detach(f.ctx)
		f.requireNoError(err)
		requireOutage := func(method string, err error) {
			f.Helper()
			f.require(errors.Is(err, watchlock.ErrUnavailable) && !errors.Is(err, watchlock.ErrLocked) &&
				!errors.Is(err, watchlock.ErrNotHeld) && !errors.Is(err, watchlock.ErrLost), "%s: got error %v", method, err)
		}
		unlocked := f.mustLock(m.Mutex("unlocked", watchlock.WithTTL(time.Hour)))
		detached := f.mustLock(m.Mutex("detached", watchlock.WithTTL(time.Hour)))

		forge(replyingFor(time.Hour, reply))
		requireOutage("TryLock", m.Mutex(f.key).TryLock(f.ctx))
		requireOutage("Lock", m.Mutex(f.key).Lock(f.ctx))
		requireOutage("MultiMutex", m.MultiMutex([]string{"a", "b"}).TryLock(f.ctx))
		requireOutage("Resume", m.Mutex("resumed").Resume(f.ctx, ticket))
		requireOutage("Release", m.Release(f.ctx, "unlocked", unlocked.Lease().Token()))
		requireOutage("Revoke", m.Revoke(f.ctx, "unlocked", unlocked.Lease().Token()))
		requireOutage("Unlock", unlocked.Unlock(f.ctx))
		requireOutage("Detach", errorOf(detached.Detach(f.ctx)))
		state, err := m.Inspect(f.ctx, f.key)
		f.require(err != nil, "Inspect gives %+v", state)
	})
}

func TestMisshapenReplyNeitherRenewsNorEndsALease(t *testing.T) {
	forEachMisshapenReply(t, func(f *fixture, reply any) {
		m, forge := f.newForgedManager()
		lease := f.mustLockAndListen(m.Mutex(f.key))
		deadline := lease.Deadline()
		forge(replyingFor(10*time.Second, reply))
		f.sleep(9 * time.Second)
		f.requireTime("the deadline", lease.Deadline(), deadline)
		f.awaitRenewal(lease)
	})
}

func TestAcquireThatRanButGotAMisshapenReplyLeavesNothing(t *testing.T) {
	inBubble(t, func(f *fixture) {
		m, forge := f.newForgedManager(withoutPolling...)
		forge(func(n int64, run func()) any {
			if run(); n == 1 {
				return "OK"
			}
			return nil
		})
		f.requireErrorContains(m.Mutex(f.key).TryLock(f.ctx), "unexpected reply")
		f.awaitNoKeys()
	})
}
