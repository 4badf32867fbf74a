package watchlock_test

import (
	"context"
	"errors"
	"flag"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
	"github.com/watchlock/watchlock/internal/testredis"
	"github.com/watchlock/watchlock/scripts"
)

const (
	// ttl is for leases that must survive, or lapse, while a test watches.
	// A machine would have to stall for over a second to lose one.
	ttl = 2 * time.Second
	// never is a TTL or poll interval that no test can be helped by.
	never = time.Hour
)

// What a proxy finds in the requests for each script.
var (
	acquireCall = redis.NewScript(scripts.Acquire).Hash()
	extendCall  = redis.NewScript(scripts.Extend).Hash()
	releaseCall = redis.NewScript(scripts.Release).Hash()
)

// background is for calls that no context should end.
var background = context.Background()

func TestMain(m *testing.M) {
	logging.Disable()
	if addr := os.Getenv(childAddrVariable); addr != "" {
		runChild(addr)
		return
	}
	_ = flag.Set("test.parallel", "8") // the tests mostly wait for TTLs; a flag still overrides this
	goleak.VerifyTestMain(m)
}

// A deployment is one or more running servers.
type deployment struct {
	addr    string // if it is a single server
	quorum  bool
	connect func() []redis.UniversalClient
}

func singleServer(addr string) deployment {
	return deployment{addr: addr, connect: func() []redis.UniversalClient {
		return []redis.UniversalClient{redis.NewClient(&redis.Options{Addr: addr})}
	}}
}

func startMiniredis(t *testing.T) deployment {
	server := miniredis.RunT(t)
	server.ClockTTL(true)
	return singleServer(server.Addr())
}

func startRedis(t *testing.T) deployment { return singleServer(testredis.Start(t).Addr) }

// A site is a test with a deployment, and a key of its own there.
type site struct {
	*testing.T
	deployment
	key    string
	ctx    context.Context // ends if the test hangs
	stores []redis.UniversalClient
	redis  redis.UniversalClient // the first of stores
}

func newSite(t *testing.T, d deployment) *site {
	ctx, cancel := context.WithTimeout(background, 2*testredis.Patience)
	t.Cleanup(cancel)
	s := &site{T: t, deployment: d, key: t.Name(), ctx: ctx}
	s.stores = s.clients()
	s.redis = s.stores[0]
	return s
}

// onEachServer runs test on a miniredis and on a real server, both its own.
func onEachServer(t *testing.T, test func(*site)) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) deployment{"miniredis": startMiniredis, "redis": startRedis} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newSite(t, start(t)))
		})
	}
}

// onRedis returns a site on a real server of the test's own.
func onRedis(t *testing.T) *site {
	t.Parallel()
	return newSite(t, startRedis(t))
}

func (s *site) clients() []redis.UniversalClient {
	clients := s.connect()
	for _, client := range clients {
		s.Cleanup(func() { _ = client.Close() })
	}
	return clients
}

func (s *site) closeAtEnd(m *watchlock.Manager) *watchlock.Manager {
	s.Cleanup(func() { s.ok(m.Close()) })
	return m
}

// manager stands for one process: it has connections of its own.
func (s *site) manager(opts ...watchlock.Option) *watchlock.Manager {
	if s.quorum {
		return s.closeAtEnd(watchlock.NewQuorum(s.clients(), opts...))
	}
	return s.closeAtEnd(watchlock.New(s.clients()[0], opts...))
}

// proxied returns a Manager behind a proxy. The scripts are loaded first, so
// that a trap catches the request that counts rather than a NOSCRIPT.
func (s *site) proxied(opts ...watchlock.Option) (*watchlock.Manager, *faultproxy.Proxy) {
	for _, script := range []string{scripts.Acquire, scripts.Extend, scripts.Release} {
		s.ok(s.redis.ScriptLoad(s.ctx, script).Err())
	}
	proxy := faultproxy.Start(s, s.addr)
	client := redis.NewClient(&redis.Options{Addr: proxy.Addr(), Dialer: proxy.Dial})
	s.Cleanup(func() { _ = client.Close() })
	m := s.closeAtEnd(watchlock.New(client, opts...))
	s.Cleanup(proxy.Cut) // so that Close need not wait for silent connections
	return m, proxy
}

// mutex returns a mutex on the site's key in a process of its own.
func (s *site) mutex(opts ...watchlock.Option) *watchlock.Mutex {
	return s.manager().Mutex(s.key, opts...)
}

func (s *site) locked(mu *watchlock.Mutex) *watchlock.Mutex {
	s.Helper()
	s.ok(mu.Lock(s.ctx))
	return mu
}

func (s *site) held(lease *watchlock.Lease, err error) *watchlock.Lease {
	s.Helper()
	s.ok(err)
	return lease
}

func (s *site) ok(err error) {
	s.Helper()
	if err != nil {
		s.Fatalf("unexpected error: %v", err)
	}
}

func (s *site) is(err, want error) {
	s.Helper()
	if !errors.Is(err, want) {
		s.Fatalf("got error %v, want %v", err, want)
	}
}

func (s *site) says(err error, want string) {
	s.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		s.Fatalf("got error %v, want one that says %q", err, want)
	}
}

func (s *site) assert(holds bool, format string, args ...any) {
	s.Helper()
	if !holds {
		s.Fatalf(format, args...)
	}
}

func (s *site) eventually(what string, holds func() bool) {
	s.Helper()
	testredis.Eventually(s, what, holds)
}

func (s *site) await(what string, done <-chan struct{}) {
	s.Helper()
	select {
	case <-done:
	case <-time.After(testredis.Patience):
		s.Fatalf("gave up waiting until %s", what)
	}
}

// ends waits for the lease to end, and checks why.
func (s *site) ends(lease *watchlock.Lease, cause error) {
	s.Helper()
	s.await("the lease ends", lease.Context().Done())
	s.is(context.Cause(lease.Context()), cause)
}

func (s *site) alive(lease *watchlock.Lease) {
	s.Helper()
	s.ok(context.Cause(lease.Context()))
}

// renewed waits for the lease's next renewal.
func (s *site) renewed(lease *watchlock.Lease) {
	s.Helper()
	before := lease.Deadline()
	s.eventually("the lease is renewed", func() bool {
		s.alive(lease)
		return lease.Deadline().After(before)
	})
}

// busy checks that another process cannot take the site's key.
func (s *site) busy() {
	s.Helper()
	s.is(s.mutex().TryLock(s.ctx), watchlock.ErrLocked)
}

// free checks that another process can take key.
func (s *site) free(key string) {
	s.Helper()
	s.ok(s.manager().Mutex(key).TryDo(s.ctx, func(context.Context) error { return nil }))
}

// erase deletes key behind its holder's back.
func (s *site) erase(key string) {
	s.Helper()
	for _, store := range s.stores {
		// On a quorum, a grant may still be on its way.
		s.eventually("the key is there to delete", func() bool { return store.Del(s.ctx, key).Val() == 1 })
	}
}

// noKeysLeft waits for a single server to be empty.
func (s *site) noKeysLeft() {
	s.Helper()
	s.eventually("no key is left", func() bool { return len(s.keys()) == 0 })
}

func (s *site) keys() []string {
	s.Helper()
	keys, err := s.redis.Keys(s.ctx, "*").Result()
	s.ok(err)
	slices.Sort(keys)
	return keys
}

// queued waits until key has n waiters.
func (s *site) queued(key string, n int) {
	s.Helper()
	m := watchlock.New(s.redis)
	defer m.Close()
	s.eventually("the waiters are queued", func() bool {
		state, err := m.Inspect(s.ctx, key)
		s.ok(err)
		return len(state.Waiters) == n
	})
}

// A call is a function running in the background.
type call struct {
	site *site
	done chan struct{}
	err  error
}

func (s *site) start(fn func() error) *call {
	c := &call{site: s, done: make(chan struct{})}
	go func() {
		defer close(c.done)
		c.err = fn()
	}()
	return c
}

func (s *site) startLock(mu *watchlock.Mutex) *call {
	return s.start(func() error { return mu.Lock(s.ctx) })
}

func (c *call) result() error {
	c.site.Helper()
	c.site.await("the call returns", c.done)
	return c.err
}

// blocked checks that the call goes on waiting.
func (c *call) blocked() {
	c.site.Helper()
	select {
	case <-c.done:
		c.site.Fatalf("the call returned (%v), but should still be waiting", c.err)
	case <-time.After(100 * time.Millisecond):
	}
}
