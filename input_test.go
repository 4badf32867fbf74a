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

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
)

// offline returns a site whose clients fail the test if they try to connect.
func offline(t *testing.T) *site {
	t.Parallel()
	return newSite(t, deployment{connect: func() []redis.UniversalClient {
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

func errorOf[T any](_ T, err error) error { return err }

func (s *site) mustNotRun(context.Context) error {
	s.Error("the work ran")
	return nil
}

func (s *site) mutexCalls(ctx context.Context, mu *watchlock.Mutex) outcomes {
	return outcomes{
		"Lock":    mu.Lock(ctx),
		"TryLock": mu.TryLock(ctx),
		"Do":      mu.Do(ctx, s.mustNotRun),
		"TryDo":   mu.TryDo(ctx, s.mustNotRun),
		"Lead":    mu.Lead(ctx, s.mustNotRun),
	}
}

func (s *site) readerCalls(ctx context.Context, rw *watchlock.RWMutex) outcomes {
	return outcomes{
		"RLock":    errorOf(rw.RLock(ctx)),
		"TryRLock": errorOf(rw.TryRLock(ctx)),
		"RDo":      rw.RDo(ctx, s.mustNotRun),
	}
}

func (s *site) semaphoreCalls(ctx context.Context, sem *watchlock.Semaphore, n int) outcomes {
	return outcomes{
		"Acquire":      errorOf(sem.Acquire(ctx, n)),
		"TryAcquire":   errorOf(sem.TryAcquire(ctx, n)),
		"Semaphore.Do": sem.Do(ctx, n, s.mustNotRun),
	}
}

// acquireCalls asks for every kind of lock in every way.
func (s *site) acquireCalls(ctx context.Context, m *watchlock.Manager, key string, opts ...watchlock.Option) outcomes {
	all := s.mutexCalls(ctx, m.Mutex(key, opts...))
	all["MultiMutex.Lock"] = m.MultiMutex([]string{"another", key}, opts...).Lock(ctx)
	maps.Copy(all, s.readerCalls(ctx, m.RWMutex(key, opts...)))
	maps.Copy(all, s.semaphoreCalls(ctx, m.Semaphore(key, 2, opts...), 1))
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

// allSay checks that every call names the cause, and that none passes for a busy lock.
func (s *site) allSay(want string, groups ...outcomes) {
	s.Helper()
	for _, group := range groups {
		for method, err := range group {
			if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, watchlock.ErrLocked) {
				s.Errorf("%s: got error %v, want one that says %q", method, err, want)
			}
		}
	}
}

// unusable checks that every call through m fails, and names the cause.
func (s *site) unusable(m *watchlock.Manager, want string) {
	s.Helper()
	s.closeAtEnd(m)
	s.allSay(want, s.acquireCalls(s.ctx, m, s.key), otherCalls(s.ctx, m, s.key), listCall(s.ctx, m),
		s.acquireCalls(s.ctx, m, s.key, watchlock.WithTTL(never), watchlock.WithReplicas(1)))
}

func TestNilClientIsRefused(t *testing.T) {
	s := offline(t)
	for _, client := range []redis.UniversalClient{nil, (*redis.Client)(nil), (*redis.ClusterClient)(nil)} {
		s.unusable(watchlock.New(client), "client is nil")
		quorum := s.closeAtEnd(watchlock.NewQuorum(append(offlineQuorum(t), client)))
		s.allSay("client is nil", s.mutexCalls(s.ctx, quorum.Mutex(s.key)), otherCalls(s.ctx, quorum, s.key))
	}
}

func TestClientsThatMoveKeysBetweenServersAreRefused(t *testing.T) {
	t.Parallel()
	s := newSite(t, startMiniredis(t)) // for the clients' own health checks
	ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"shard": s.addr}})
	defer ring.Close()
	s.unusable(watchlock.New(ring), "a Ring client")

	multi, err := redis.NewMultiDBClient(s.ctx, &redis.MultiDBOptions{
		Clients: []redis.MultiDBClientConfig{{Options: &redis.Options{Addr: s.addr}}},
	})
	s.ok(err)
	defer multi.Close()
	s.unusable(watchlock.New(multi), "a MultiDB client")
	s.assert(len(s.keys()) == 0, "keys were written: %q", s.keys())
}

func TestMissingKeyOrTokenIsRefused(t *testing.T) {
	s := offline(t)
	m := s.manager()
	s.allSay("key is empty", s.acquireCalls(s.ctx, m, ""), otherCalls(s.ctx, m, ""))
	s.allSay("no keys", s.mutexCalls(s.ctx, m.MultiMutex(nil)), s.mutexCalls(s.ctx, m.MultiMutex([]string{})))
	s.allSay("token is empty", outcomes{"Release": m.Release(s.ctx, s.key, ""), "Revoke": m.Revoke(s.ctx, s.key, "")})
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
			s := offline(t)
			s.allSay(c.want, s.acquireCalls(s.ctx, s.manager(), s.key, c.opts...), s.acquireCalls(s.ctx, s.manager(c.opts...), s.key),
				s.acquireCalls(s.ctx, s.manager(c.opts...), s.key, watchlock.WithFencing()))
		})
	}
}

func TestErrorNamesTheKey(t *testing.T) {
	s := offline(t)
	m := s.manager(watchlock.WithTTL(30))
	s.says(m.Mutex("line\nbreak").Lock(s.ctx), `"line\nbreak"`)
	s.says(m.MultiMutex([]string{"given first", "another"}).Lock(s.ctx), `"given first"`)
}

func TestInputAtTheLimitsIsAccepted(t *testing.T) {
	onEachServer(t, func(s *site) {
		m := s.manager(watchlock.WithTTL(never))
		for _, opts := range [][]watchlock.Option{
			{watchlock.WithGrace(never / 2)},
			{watchlock.WithGrace(never * 9 / 10), watchlock.WithoutRenewal()},
			{watchlock.WithLabel(strings.Repeat("x", 256))},
			{watchlock.WithLabel("")},
			{watchlock.WithTokenFunc(func() string { return strings.Repeat("x", 1024) })},
			{watchlock.WithPollInterval(time.Millisecond), watchlock.WithMinHold(0), watchlock.WithMaxHold(0), watchlock.WithReplicas(0)},
		} {
			s.ok(s.locked(m.Mutex(s.key, opts...)).Unlock(s.ctx))
		}
		s.ok(s.held(m.Semaphore(s.key, 3).TryAcquire(s.ctx, 3)).Release(s.ctx))

		// The least TTL is too short to hold steadily, so it meets a busy lock.
		s.locked(m.Mutex(s.key))
		s.is(m.Mutex(s.key, watchlock.WithTTL(10*time.Millisecond)).TryLock(s.ctx), watchlock.ErrLocked)
	})
}

func TestNilFunctionIsRefused(t *testing.T) {
	s := offline(t)
	m := s.manager()
	s.allSay("function to run is nil", outcomes{
		"Do":           m.Mutex(s.key).Do(s.ctx, nil),
		"TryDo":        m.Mutex(s.key).TryDo(s.ctx, nil),
		"Lead":         m.Mutex(s.key).Lead(s.ctx, nil),
		"RDo":          m.RWMutex(s.key).RDo(s.ctx, nil),
		"Semaphore.Do": m.Semaphore(s.key, 1).Do(s.ctx, 1, nil),
	})
}

func TestNilOrEndedContextIsRefused(t *testing.T) {
	s := offline(t)
	m := s.manager()
	ended, cancel := context.WithCancel(s.ctx)
	cancel()
	for want, ctx := range map[string]context.Context{"context is nil": nil, "context canceled": ended} {
		s.allSay(want, s.acquireCalls(ctx, m, s.key), otherCalls(ctx, m, s.key), listCall(ctx, m))
	}
}

func TestQuorumNeedsDistinctServers(t *testing.T) {
	s := offline(t)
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
		m := s.closeAtEnd(watchlock.NewQuorum(c.clients))
		s.allSay(c.want, s.mutexCalls(s.ctx, m.Mutex(s.key)), otherCalls(s.ctx, m, s.key), listCall(s.ctx, m))
	}
}

func TestQuorumNamesWhatItCannotMakeSafeBeforeAnyIO(t *testing.T) {
	s := offline(t)
	m := s.closeAtEnd(watchlock.NewQuorum(offlineQuorum(t)))
	for name, option := range map[string]watchlock.Option{"WithFencing": watchlock.WithFencing(), "WithReplicas": watchlock.WithReplicas(1)} {
		byDefault := s.closeAtEnd(watchlock.NewQuorum(offlineQuorum(t), option))
		s.allSay(name, s.mutexCalls(s.ctx, m.Mutex(s.key, option)), s.mutexCalls(s.ctx, byDefault.Mutex(s.key)))
	}
	rw := m.RWMutex("key")
	s.allSay("RWMutex", s.mutexCalls(s.ctx, rw.Mutex), s.readerCalls(s.ctx, rw))
	s.allSay("Semaphore", s.semaphoreCalls(s.ctx, m.Semaphore("key", 2), 1))
}

func TestImpossibleSemaphoreSizeOrWeightIsRefused(t *testing.T) {
	s := offline(t)
	m := s.manager()
	for _, size := range []int{0, -1} {
		s.allSay("size must be from 1", s.semaphoreCalls(s.ctx, m.Semaphore(s.key, size), 1))
	}
	if huge := int64(1<<50 + 1); int64(int(huge)) == huge { // where an int can hold it
		s.allSay("size must be from 1 to 2^50", s.semaphoreCalls(s.ctx, m.Semaphore(s.key, int(huge)), 1))
	}
	for _, n := range []int{0, -1, 4} {
		s.allSay(fmt.Sprintf("cannot take %d permits from a semaphore of size 3", n), s.semaphoreCalls(s.ctx, m.Semaphore(s.key, 3), n))
	}
}

func TestBadTokenIsRefused(t *testing.T) {
	s := offline(t)
	for token, want := range map[string]string{
		"":                        "WithTokenFunc: a token must have 1 to 1024 bytes, not 0",
		strings.Repeat("x", 1025): "WithTokenFunc: a token must have 1 to 1024 bytes, not 1025",
		"watchlock:size":          `WithTokenFunc: a token must not begin with "watchlock:"`,
		"watchlock:detached:x":    `WithTokenFunc: a token must not begin with "watchlock:"`,
	} {
		s.allSay(want, s.acquireCalls(s.ctx, s.manager(), s.key, watchlock.WithTokenFunc(func() string { return token })))
	}
}

func TestRepeatedTokenIsRefusedAndSparesTheHolder(t *testing.T) {
	onEachServer(t, func(s *site) {
		same := watchlock.WithTokenFunc(func() string { return "same" })
		holder := s.locked(s.mutex(same))
		reader := s.held(s.manager(same).RWMutex(s.key + ":shared").RLock(s.ctx))

		m := s.manager(same)
		s.allSay("must never repeat", s.mutexCalls(s.ctx, m.Mutex(s.key)), s.readerCalls(s.ctx, m.RWMutex(reader.Key())))
		s.ok(m.Close()) // so any rollback has finished
		s.ok(holder.Unlock(s.ctx))
		s.ok(reader.Release(s.ctx))
	})
}

func TestPanickingTokenFuncLeavesTheMutexUsable(t *testing.T) {
	onEachServer(t, func(s *site) {
		calls := 0
		mu := s.mutex(watchlock.WithTokenFunc(func() string {
			if calls++; calls == 1 {
				panic("no token")
			}
			return fmt.Sprint(calls)
		}))
		func() {
			defer func() { s.assert(recover() == "no token", "the panic did not reach the caller") }()
			_ = mu.Lock(s.ctx)
		}()
		s.assert(len(s.keys()) == 0, "keys were written: %q", s.keys())
		s.ok(mu.TryLock(s.ctx))
		s.ok(mu.Unlock(s.ctx))
	})
}

func TestGarbageTicketIsRefused(t *testing.T) {
	s := offline(t)
	mu := s.manager().Mutex("key")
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
		err := mu.Resume(s.ctx, ticket)
		s.allSay("not a ticket", outcomes{fmt.Sprintf("Resume(%q)", ticket): err})
		s.is(err, watchlock.ErrNotHeld)
	}
	s.says(mu.Resume(s.ctx, "wl1.00000000.0.dG9rZW4"), "other keys")
}

// A clientWrapper hides a client's type, as an application's own wrapper does.
type clientWrapper struct{ redis.UniversalClient }

func TestIndirectClientsWork(t *testing.T) {
	t.Parallel()
	for name, wrap := range map[string]func(*site, *redis.Client) redis.UniversalClient{
		"wrapper": func(_ *site, c *redis.Client) redis.UniversalClient { return clientWrapper{c} },
		"AutoPipeline": func(s *site, c *redis.Client) redis.UniversalClient {
			client, err := c.AutoPipeline()
			s.ok(err)
			return client
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachServer(t, func(s *site) {
				client := wrap(s, s.clients()[0].(*redis.Client))
				m := s.closeAtEnd(watchlock.New(client))
				holder := s.locked(m.Mutex(s.key, watchlock.WithTTL(ttl)))
				s.renewed(holder.Lease())
				s.busy()
				s.ok(listCall(s.ctx, m)["List"])

				next := m.Mutex(s.key, patient...)
				waiting := s.startLock(next)
				s.queued(s.key, 1)
				s.ok(holder.Unlock(s.ctx))
				s.ok(waiting.result())
				s.ok(next.Unlock(s.ctx))

				// WAIT might go to another connection than the write's.
				s.says(m.Mutex(s.key, watchlock.WithReplicas(1)).Lock(s.ctx), "WithReplicas: a client of type")
				s.ok(m.Close())
				s.ok(client.Ping(s.ctx).Err())
			})
		})
	}
}

func TestCloseNeverClosesTheClient(t *testing.T) {
	onEachServer(t, func(s *site) {
		client := s.clients()[0]
		m, other := watchlock.New(client), s.closeAtEnd(watchlock.New(client))
		holder := s.locked(m.Mutex(s.key))
		waiting := s.startLock(m.Mutex(s.key)) // so that there is a subscription to close
		s.queued(s.key, 1)
		s.ok(m.Close())
		s.ok(m.Close())
		s.is(waiting.result(), watchlock.ErrClosed)

		s.ok(client.Ping(s.ctx).Err())
		s.ok(holder.Unlock(s.ctx))
		s.ok(s.locked(other.Mutex(s.key)).Unlock(s.ctx))
	})
}
