package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

// newOfflineFixture returns a fixture whose clients fail the test if they try to connect.
func newOfflineFixture(t *testing.T) *fixture {
	t.Parallel()
	return newFixture(t, deployment{connect: func() []redis.UniversalClient {
		return []redis.UniversalClient{offlineClient(t, 1)}
	}})
}

// offlineClient never dials. The port only tells one server from another.
func offlineClient(t *testing.T, port int) *redis.Client {
	var dialed atomic.Bool
	client := redis.NewClient(&redis.Options{
		Addr: fmt.Sprint("127.0.0.1:", port),
		Dialer: func(context.Context, string, string) (net.Conn, error) {
			dialed.Store(true)
			return nil, redis.ErrClosed // which is not retried
		},
	})
	t.Cleanup(func() {
		_ = client.Close()
		if dialed.Load() {
			t.Error("the library tried to connect")
		}
	})
	return client
}

func offlineQuorum(t *testing.T) []redis.UniversalClient {
	return []redis.UniversalClient{offlineClient(t, 1), offlineClient(t, 2), offlineClient(t, 3)}
}

// outcomes holds the errors of calls, by the name of the method.
type outcomes map[string]error

func (f *fixture) mutexCalls(ctx context.Context, mu *watchlock.Mutex) outcomes {
	return outcomes{
		"Lock":    mu.Lock(ctx),
		"TryLock": mu.TryLock(ctx),
		"Do":      mu.Do(ctx, f.mustNotRun),
		"TryDo":   mu.TryDo(ctx, f.mustNotRun),
		"Lead":    mu.Lead(ctx, f.mustNotRun),
	}
}

func (f *fixture) readerCalls(ctx context.Context, rw *watchlock.RWMutex) outcomes {
	return outcomes{
		"RLock":    errorOf(rw.RLock(ctx)),
		"TryRLock": errorOf(rw.TryRLock(ctx)),
		"RDo":      rw.RDo(ctx, f.mustNotRun),
	}
}

func (f *fixture) semaphoreCalls(ctx context.Context, sem *watchlock.Semaphore, n int) outcomes {
	return outcomes{
		"Acquire":      errorOf(sem.Acquire(ctx, n)),
		"TryAcquire":   errorOf(sem.TryAcquire(ctx, n)),
		"Semaphore.Do": sem.Do(ctx, n, f.mustNotRun),
	}
}

// acquireCalls asks for every kind of lock in every way.
func (f *fixture) acquireCalls(ctx context.Context, m *watchlock.Manager, key string, opts ...watchlock.Option) outcomes {
	all := f.mutexCalls(ctx, m.Mutex(key, opts...))
	all["MultiMutex.Lock"] = m.MultiMutex([]string{"another", key}, opts...).Lock(ctx)
	maps.Copy(all, f.readerCalls(ctx, m.RWMutex(key, opts...)))
	maps.Copy(all, f.semaphoreCalls(ctx, m.Semaphore(key, 2, opts...), 1))
	return all
}

// otherCalls makes the remaining calls that name a key and would need Redis.
func otherCalls(ctx context.Context, m *watchlock.Manager, key string) outcomes {
	return outcomes{
		"Detach":  errorOf(m.Mutex(key).Detach(ctx)),
		"Resume":  m.Mutex(key).Resume(ctx, "ticket"),
		"Release": m.Release(ctx, key, "token"),
		"Revoke":  m.Revoke(ctx, key, "token"),
		"Inspect": errorOf(m.Inspect(ctx, key)),
	}
}

func listCall(ctx context.Context, m *watchlock.Manager) outcomes {
	var err error
	for _, failure := range m.List(ctx, "*") {
		err = errors.Join(err, failure)
	}
	return outcomes{"List": err}
}

// requireAllFailWith checks that every call names the cause, and that none passes for a busy lock.
func (f *fixture) requireAllFailWith(want string, groups ...outcomes) {
	f.Helper()
	for _, group := range groups {
		for method, err := range group {
			if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, watchlock.ErrLocked) {
				f.Errorf("%s: got error %v, want one that says %q", method, err, want)
			}
		}
	}
}

// requireUnusable checks that every call through m fails, and names the cause.
func (f *fixture) requireUnusable(m *watchlock.Manager, want string) {
	f.Helper()
	f.closeAtEnd(m)
	f.requireAllFailWith(want, f.acquireCalls(f.ctx, m, f.key), otherCalls(f.ctx, m, f.key), listCall(f.ctx, m),
		f.acquireCalls(f.ctx, m, f.key, watchlock.WithTTL(time.Hour), watchlock.WithReplicas(1)))
}

func TestNilClientIsRefused(t *testing.T) {
	f := newOfflineFixture(t)
	for _, client := range []redis.UniversalClient{nil, (*redis.Client)(nil), (*redis.ClusterClient)(nil)} {
		f.requireUnusable(watchlock.New(client), "client is nil")
		quorum := f.closeAtEnd(watchlock.NewQuorum(append(offlineQuorum(t), client)))
		f.requireAllFailWith("client is nil", f.mutexCalls(f.ctx, quorum.Mutex(f.key)), otherCalls(f.ctx, quorum, f.key))
	}
}

func TestClientsThatMoveKeysBetweenServersAreRefused(t *testing.T) {
	t.Parallel()
	mini := miniredis.RunT(t) // for the clients' own health checks
	f := newFixture(t, deploymentOf(server{addr: mini.Addr()}))
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"shard": f.servers[0].addr}})
	defer ring.Close()
	f.requireUnusable(watchlock.New(ring), "a Ring client")

	multi, err := redis.NewMultiDBClient(f.ctx, &redis.MultiDBOptions{
		Clients: []redis.MultiDBClientConfig{{Options: &redis.Options{Addr: f.servers[0].addr}}},
	})
	f.requireNoError(err)
	defer multi.Close()
	f.requireUnusable(watchlock.New(multi), "a MultiDB client")
	f.require(len(f.storedKeys()) == 0, "keys were written: %q", f.storedKeys())
}

func TestMissingKeyOrTokenIsRefused(t *testing.T) {
	f := newOfflineFixture(t)
	m := f.newManager()
	f.requireAllFailWith("key is empty", f.acquireCalls(f.ctx, m, ""), otherCalls(f.ctx, m, ""))
	f.requireAllFailWith("no keys", f.mutexCalls(f.ctx, m.MultiMutex(nil)), f.mutexCalls(f.ctx, m.MultiMutex([]string{})))
	f.requireAllFailWith("token is empty", outcomes{"Release": m.Release(f.ctx, f.key, ""), "Revoke": m.Revoke(f.ctx, f.key, "")})
}

func TestBadOptionIsRefusedByName(t *testing.T) {
	t.Parallel()
	type options = []watchlock.Option
	second := watchlock.WithTTL(time.Second)
	for name, c := range map[string]struct {
		opts options
		want string
	}{
		"bare TTL":               {options{watchlock.WithTTL(30)}, "WithTTL(30ns): the least is 10ms; a bare number counts nanoseconds"},
		"zero TTL":               {options{watchlock.WithTTL(0)}, "WithTTL(0s)"},
		"negative TTL":           {options{watchlock.WithTTL(-time.Second)}, "WithTTL(-1s)"},
		"TTL just too short":     {options{watchlock.WithTTL(10*time.Millisecond - 1)}, "the least is 10ms"},
		"endless TTL":            {options{watchlock.WithTTL(1<<63 - 1)}, "the most is ten years"},
		"zero grace":             {options{watchlock.WithGrace(0)}, "WithGrace(0s): the grace must be positive"},
		"negative grace":         {options{watchlock.WithGrace(-time.Second)}, "WithGrace(-1s): the grace must be positive"},
		"grace above half":       {options{watchlock.WithGrace(time.Second/2 + 1), second}, "no time to renew"},
		"grace of a fixed lease": {options{second, watchlock.WithGrace(time.Second), watchlock.WithoutRenewal()}, "shorter than the TTL"},
		"bare poll interval":     {options{watchlock.WithPollInterval(30)}, "WithPollInterval(30ns)"},
		"bare minimum hold":      {options{watchlock.WithMinHold(30)}, "WithMinHold(30ns)"},
		"negative maximum hold":  {options{watchlock.WithMaxHold(-time.Second)}, "WithMaxHold(-1s)"},
		"negative replicas":      {options{watchlock.WithReplicas(-1)}, "WithReplicas(-1)"},
		"long label":             {options{watchlock.WithLabel(strings.Repeat("x", 257))}, "WithLabel: the label has 257 bytes"},
		"nil option":             {options{second, nil}, "Option is nil"},
		"nil observer":           {options{watchlock.WithObserver(nil)}, "observer is nil"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newOfflineFixture(t)
			f.requireAllFailWith(c.want, f.acquireCalls(f.ctx, f.newManager(), f.key, c.opts...), f.acquireCalls(f.ctx, f.newManager(c.opts...), f.key),
				f.acquireCalls(f.ctx, f.newManager(c.opts...), f.key, watchlock.WithFencing()))
		})
	}
}

func TestErrorNamesTheKey(t *testing.T) {
	f := newOfflineFixture(t)
	m := f.newManager(watchlock.WithTTL(30))
	f.requireErrorContains(m.Mutex("line\nbreak").Lock(f.ctx), `"line\nbreak"`)
	f.requireErrorContains(m.MultiMutex([]string{"given first", "another"}).Lock(f.ctx), `"given first"`)
}

func TestInputAtTheLimitsIsAccepted(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		m := f.newManager(watchlock.WithTTL(time.Hour))
		for _, opts := range [][]watchlock.Option{
			{watchlock.WithGrace(time.Hour / 2)},
			{watchlock.WithGrace(time.Hour * 9 / 10), watchlock.WithoutRenewal()},
			{watchlock.WithLabel(strings.Repeat("x", 256))},
			{watchlock.WithLabel("")},
			{watchlock.WithTokenFunc(func() string { return strings.Repeat("x", 1024) })},
			{watchlock.WithPollInterval(time.Millisecond), watchlock.WithMinHold(0), watchlock.WithMaxHold(0), watchlock.WithReplicas(0)},
		} {
			f.requireNoError(f.mustLock(m.Mutex(f.key, opts...)).Unlock(f.ctx))
		}
		f.requireNoError(f.mustAcquire(m.Semaphore(f.key, 3).TryAcquire(f.ctx, 3)).Release(f.ctx))

		// The least TTL is too short to hold steadily, so it meets a busy lock.
		f.mustLock(m.Mutex(f.key))
		f.requireErrorIs(m.Mutex(f.key, watchlock.WithTTL(10*time.Millisecond)).TryLock(f.ctx), watchlock.ErrLocked)
	})
}

func TestNilFunctionIsRefused(t *testing.T) {
	f := newOfflineFixture(t)
	m := f.newManager()
	f.requireAllFailWith("function to run is nil", outcomes{
		"Do":           m.Mutex(f.key).Do(f.ctx, nil),
		"TryDo":        m.Mutex(f.key).TryDo(f.ctx, nil),
		"Lead":         m.Mutex(f.key).Lead(f.ctx, nil),
		"RDo":          m.RWMutex(f.key).RDo(f.ctx, nil),
		"Semaphore.Do": m.Semaphore(f.key, 1).Do(f.ctx, 1, nil),
	})
}

func TestNilOrEndedContextIsRefused(t *testing.T) {
	f := newOfflineFixture(t)
	m := f.newManager()
	ended, cancel := context.WithCancel(f.ctx)
	cancel()
	for want, ctx := range map[string]context.Context{"context is nil": nil, "context canceled": ended} {
		f.requireAllFailWith(want, f.acquireCalls(ctx, m, f.key), otherCalls(ctx, m, f.key), listCall(ctx, m))
	}
}

func TestQuorumNeedsDistinctServers(t *testing.T) {
	f := newOfflineFixture(t)
	clients := offlineQuorum(t)
	wrapped := &clientWrapper{clients[0]}
	for _, c := range []struct {
		clients []redis.UniversalClient
		want    string
	}{
		{nil, "at least one client"},
		{[]redis.UniversalClient{clients[0], clients[1], clients[0]}, "clients 0 and 2 of the quorum are for the same server"},
		{[]redis.UniversalClient{clients[0], clients[1], offlineClient(t, 2)}, "clients 1 and 2 of the quorum are for the same server"},
		{[]redis.UniversalClient{wrapped, wrapped, clients[1]}, "clients 0 and 1 of the quorum are for the same server"},
	} {
		m := f.closeAtEnd(watchlock.NewQuorum(c.clients))
		f.requireAllFailWith(c.want, f.mutexCalls(f.ctx, m.Mutex(f.key)), otherCalls(f.ctx, m, f.key), listCall(f.ctx, m))
	}
}

func TestQuorumNamesWhatItCannotMakeSafeBeforeAnyIO(t *testing.T) {
	f := newOfflineFixture(t)
	m := f.closeAtEnd(watchlock.NewQuorum(offlineQuorum(t)))
	for name, option := range map[string]watchlock.Option{"WithFencing": watchlock.WithFencing(), "WithReplicas": watchlock.WithReplicas(1)} {
		byDefault := f.closeAtEnd(watchlock.NewQuorum(offlineQuorum(t), option))
		f.requireAllFailWith(name, f.mutexCalls(f.ctx, m.Mutex(f.key, option)), f.mutexCalls(f.ctx, byDefault.Mutex(f.key)))
	}
	rw := m.RWMutex("key")
	f.requireAllFailWith("RWMutex", f.mutexCalls(f.ctx, rw.Mutex), f.readerCalls(f.ctx, rw))
	f.requireAllFailWith("Semaphore", f.semaphoreCalls(f.ctx, m.Semaphore("key", 2), 1))
}

func TestImpossibleSemaphoreSizeOrWeightIsRefused(t *testing.T) {
	f := newOfflineFixture(t)
	m := f.newManager()
	for _, size := range []int{0, -1} {
		f.requireAllFailWith("size must be from 1", f.semaphoreCalls(f.ctx, m.Semaphore(f.key, size), 1))
	}
	if huge := int64(1<<50 + 1); int64(int(huge)) == huge { // where an int can hold it
		f.requireAllFailWith("size must be from 1 to 2^50", f.semaphoreCalls(f.ctx, m.Semaphore(f.key, int(huge)), 1))
	}
	for _, n := range []int{0, -1, 4} {
		f.requireAllFailWith(fmt.Sprintf("cannot take %d permits from a semaphore of size 3", n), f.semaphoreCalls(f.ctx, m.Semaphore(f.key, 3), n))
	}
}

func TestBadTokenIsRefused(t *testing.T) {
	f := newOfflineFixture(t)
	for token, want := range map[string]string{
		"":                        "WithTokenFunc: a token must have 1 to 1024 bytes, not 0",
		strings.Repeat("x", 1025): "WithTokenFunc: a token must have 1 to 1024 bytes, not 1025",
		"watchlock:size":          `WithTokenFunc: a token must not begin with "watchlock:"`,
		"watchlock:detached:x":    `WithTokenFunc: a token must not begin with "watchlock:"`,
	} {
		f.requireAllFailWith(want, f.acquireCalls(f.ctx, f.newManager(), f.key, watchlock.WithTokenFunc(func() string { return token })))
	}
}

func TestRepeatedTokenIsRefusedAndSparesTheHolder(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		same := watchlock.WithTokenFunc(func() string { return "same" })
		holder := f.mustLock(f.newMutex(same))
		reader := f.mustAcquire(f.newManager(same).RWMutex(f.key + ":shared").RLock(f.ctx))

		m := f.newManager(same)
		f.requireAllFailWith("must never repeat", f.mutexCalls(f.ctx, m.Mutex(f.key)), f.readerCalls(f.ctx, m.RWMutex(reader.Key())))
		f.requireNoError(m.Close()) // so any rollback has finished
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireNoError(reader.Release(f.ctx))
	})
}

func TestRepeatedTokenIsRefusedAfterRequestsThatNeverLeft(t *testing.T) {
	inBubble(t, func(f *fixture) {
		same := watchlock.WithTokenFunc(func() string { return "same" })
		holder := f.mustLock(f.newMutex(same))
		m, proxy := f.newProxiedManager(same)
		proxy.Refuse(true)
		rival := f.startLock(m.Mutex(f.key))
		f.sleep(time.Second)
		proxy.Refuse(false)
		f.requireErrorContains(rival.awaitResult(), "must never repeat")
		f.requireNoError(m.Close()) // so any rollback has finished
		f.requireNoError(holder.Unlock(f.ctx))
	})
}

func TestPanickingTokenFuncLeavesTheMutexUsable(t *testing.T) {
	inBubble(t, func(f *fixture) {
		calls := 0
		mu := f.newMutex(watchlock.WithTokenFunc(func() string {
			if calls++; calls == 1 {
				panic("no token")
			}
			return fmt.Sprint(calls)
		}))
		func() {
			defer func() { f.require(recover() == "no token", "the panic did not reach the caller") }()
			_ = mu.Lock(f.ctx)
		}()
		f.require(len(f.storedKeys()) == 0, "keys were written: %q", f.storedKeys())
		f.requireNoError(mu.TryLock(f.ctx))
		f.requireNoError(mu.Unlock(f.ctx))
	})
}

func TestGarbageTicketIsRefused(t *testing.T) {
	f := newOfflineFixture(t)
	mu := f.newManager().Mutex("key")
	// Most are a fault away from wl1.cae45f35.0.dG9rZW4, a ticket for this key.
	for _, ticket := range []string{
		"", "token", "...", "\x00\xff",
		"wl1.cae45f35.0",
		"wl1.cae45f35.0.dG9rZW4.more",
		"wl2.cae45f35.0.dG9rZW4",
		"wl1.cae45f35.-1.dG9rZW4",
		"wl1.cae45f35.soon.dG9rZW4",
		"wl1.cae45f35.9223372036854775807.dG9rZW4",
		"wl1.cae45f35.0.not base64",
	} {
		err := mu.Resume(f.ctx, ticket)
		f.requireAllFailWith("not a ticket", outcomes{fmt.Sprintf("Resume(%q)", ticket): err})
		f.requireErrorIs(err, watchlock.ErrNotHeld)
	}
	f.requireErrorContains(mu.Resume(f.ctx, "wl1.00000000.0.dG9rZW4"), "other keys")
}

// A clientWrapper hides a client's type, as an application's own wrapper does.
type clientWrapper struct{ redis.UniversalClient }

func TestIndirectClientsWork(t *testing.T) {
	t.Parallel()
	for name, wrap := range map[string]func(*fixture, *redis.Client) redis.UniversalClient{
		"wrapper": func(_ *fixture, c *redis.Client) redis.UniversalClient { return clientWrapper{c} },
		"AutoPipeline": func(f *fixture, c *redis.Client) redis.UniversalClient {
			client, err := c.AutoPipeline()
			f.requireNoError(err)
			return client
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBubbleAndOnRedis(t, func(f *fixture) {
				client := wrap(f, f.newClients()[0].(*redis.Client))
				m := f.closeAtEnd(watchlock.New(client))
				holder := f.mustLock(m.Mutex(f.key, watchlock.WithTTL(shortTTL)))
				f.awaitRenewal(holder.Lease())
				f.requireKeyTaken()
				f.requireNoError(listCall(f.ctx, m)["List"])

				next := m.Mutex(f.key, withoutPolling...)
				waiting := f.startLock(next)
				f.awaitWaiters(f.key, 1)
				f.requireNoError(holder.Unlock(f.ctx))
				f.requireNoError(waiting.awaitResult())
				f.requireNoError(next.Unlock(f.ctx))

				// WAIT might go to another connection than the write's.
				f.requireErrorContains(m.Mutex(f.key, watchlock.WithReplicas(1)).Lock(f.ctx), "WithReplicas: a client of type")
				f.requireNoError(m.Close())
				f.requireNoError(client.Ping(f.ctx).Err())
			})
		})
	}
}

func TestCloseNeverClosesTheClient(t *testing.T) {
	inBubbleAndOnRedis(t, func(f *fixture) {
		client := f.newClients()[0]
		m, other := watchlock.New(client), f.closeAtEnd(watchlock.New(client))
		holder := f.mustLock(m.Mutex(f.key))
		waiting := f.startLock(m.Mutex(f.key)) // so that there is a subscription to close
		f.awaitWaiters(f.key, 1)
		f.requireNoError(m.Close())
		f.requireNoError(m.Close())
		f.requireErrorIs(waiting.awaitResult(), watchlock.ErrClosed)

		f.requireNoError(client.Ping(f.ctx).Err())
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireNoError(f.mustLock(other.Mutex(f.key)).Unlock(f.ctx))
	})
}
