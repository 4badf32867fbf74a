package watchlock_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/faultproxy"
	"github.com/watchlock/watchlock/internal/testredis"
	"github.com/watchlock/watchlock/scripts"
)

// shortTTL is for leases that must survive, or lapse, while a test watches. A
// machine would have to stall for over a second to lose one. Tests use time.Hour
// for a TTL or a poll interval that must not help them.
const shortTTL = 2 * time.Second

// withoutPolling makes waiters ask Redis again only when a message or a seen expiry tells them to.
var withoutPolling = []watchlock.Option{watchlock.WithTTL(time.Hour), watchlock.WithPollInterval(time.Hour)}

// What a proxy finds in the requests for each script.
var (
	acquireSHA = redis.NewScript(scripts.Acquire).Hash()
	extendSHA  = redis.NewScript(scripts.Extend).Hash()
	releaseSHA = redis.NewScript(scripts.Release).Hash()
)

// A fixture is a test with a deployment, and a key of its own there. Its methods
// end the test when they fail, so they are for the test's own goroutine.
type fixture struct {
	*testing.T
	deployment
	key    string
	ctx    context.Context         // ends after a minute, also by a bubble's clock
	stores []redis.UniversalClient // for looking and meddling; one for each of a quorum's servers
	redis  redis.UniversalClient   // the first of stores
}

// fixtureCount keeps keys apart when -count repeats a test on a shared server.
var fixtureCount atomic.Int64

func newFixture(t *testing.T, d deployment) *fixture {
	ctx, cancel := context.WithTimeout(context.Background(), 2*testredis.Patience)
	t.Cleanup(cancel)
	f := &fixture{T: t, deployment: d, key: fmt.Sprint(fixtureCount.Add(1), ":", t.Name()), ctx: ctx}
	f.stores = f.newClients()
	f.redis = f.stores[0]
	return f
}

// Clients, Managers and locks.

func (f *fixture) newClients() []redis.UniversalClient {
	clients := f.connect()
	for _, client := range clients {
		f.Cleanup(func() { _ = client.Close() })
	}
	return clients
}

func (f *fixture) newClient(options *redis.Options) *redis.Client {
	client := redis.NewClient(options)
	f.Cleanup(func() { _ = client.Close() })
	return client
}

func (f *fixture) closeAtEnd(m *watchlock.Manager) *watchlock.Manager {
	f.Cleanup(func() { f.requireNoError(m.Close()) })
	return m
}

// newManager stands for one process: it has connections of its own.
func (f *fixture) newManager(opts ...watchlock.Option) *watchlock.Manager {
	return f.newManagerOn(f.newClients(), opts...)
}

func (f *fixture) newManagerOn(clients []redis.UniversalClient, opts ...watchlock.Option) *watchlock.Manager {
	if f.quorum {
		return f.closeAtEnd(watchlock.NewQuorum(clients, opts...))
	}
	return f.closeAtEnd(watchlock.New(clients[0], opts...))
}

// newProxiedManager returns a Manager that reaches a single server through a proxy of its own.
func (f *fixture) newProxiedManager(opts ...watchlock.Option) (*watchlock.Manager, *faultproxy.Proxy) {
	m, proxies := f.newProxiedQuorum(opts...)
	return m, proxies[0]
}

// newProxiedQuorum returns a Manager with a proxy of its own for each server.
func (f *fixture) newProxiedQuorum(opts ...watchlock.Option) (*watchlock.Manager, []*faultproxy.Proxy) {
	var clients []redis.UniversalClient
	var proxies []*faultproxy.Proxy
	for i := range f.servers {
		proxy, options := f.newProxy(i)
		clients, proxies = append(clients, f.newClient(options)), append(proxies, proxy)
	}
	m := f.newManagerOn(clients, opts...)
	f.Cleanup(func() { // so that Close need not wait for slow or silent connections
		for _, proxy := range proxies {
			proxy.Delay(0)
			proxy.Blackhole(false)
			proxy.Cut()
		}
	})
	return m, proxies
}

// newProxy returns a proxy for one of the servers, and the options for its client.
// It loads the scripts, so that a trap catches the request that counts rather than a NOSCRIPT.
func (f *fixture) newProxy(server int) (proxy *faultproxy.Proxy, options *redis.Options) {
	for _, script := range []string{scripts.Acquire, scripts.Extend, scripts.Release, scripts.Inspect} {
		f.requireNoError(f.stores[server].ScriptLoad(f.ctx, script).Err())
	}
	if f.bubble {
		proxy = faultproxy.StartInMemory(f, f.servers[server].dialInMemory)
	} else {
		proxy = faultproxy.Start(f, f.servers[server].addr)
	}
	options = f.servers[server].clientOptions()
	options.Dialer = proxy.Dial
	return proxy, options
}

// newMutex returns a mutex on the fixture's key in a process of its own.
func (f *fixture) newMutex(opts ...watchlock.Option) *watchlock.Mutex {
	return f.newManager().Mutex(f.key, opts...)
}

func (f *fixture) mustLock(mu *watchlock.Mutex) *watchlock.Mutex {
	f.Helper()
	f.requireNoError(mu.Lock(f.ctx))
	f.settle()
	return mu
}

func (f *fixture) mustAcquire(lease *watchlock.Lease, err error) *watchlock.Lease {
	f.Helper()
	f.requireNoError(err)
	return lease
}

// mustNotRun is work for a call that should fail.
func (f *fixture) mustNotRun(context.Context) error {
	f.Error("the work ran")
	return nil
}

func errorOf[T any](_ T, err error) error { return err }

// Checks.

func (f *fixture) require(holds bool, format string, args ...any) {
	f.Helper()
	if !holds {
		f.Fatalf(format, args...)
	}
}

func (f *fixture) requireNoError(err error) {
	f.Helper()
	f.require(err == nil, "unexpected error: %v", err)
}

func (f *fixture) requireErrorIs(err, want error) {
	f.Helper()
	f.require(errors.Is(err, want), "got error %v, want %v", err, want)
}

func (f *fixture) requireErrorContains(err error, want string) {
	f.Helper()
	f.require(err != nil && strings.Contains(err.Error(), want), "got error %v, want one that says %q", err, want)
}

func (f *fixture) requireRefused(_ *watchlock.Lease, err error) {
	f.Helper()
	f.requireErrorIs(err, watchlock.ErrLocked)
}

func (f *fixture) requireAlive(lease *watchlock.Lease) {
	f.Helper()
	f.requireNoError(context.Cause(lease.Context()))
}

// requireKeyTaken checks that another process cannot take the fixture's key.
func (f *fixture) requireKeyTaken() {
	f.Helper()
	f.requireErrorIs(f.newMutex().TryLock(f.ctx), watchlock.ErrLocked)
}

// requireKeyFree checks that another process can take key.
func (f *fixture) requireKeyFree(key string) {
	f.Helper()
	f.requireNoError(f.newManager().Mutex(key).TryDo(f.ctx, func(context.Context) error { return nil }))
}

func (f *fixture) requireBetween(what string, at, earliest, latest time.Time) {
	f.Helper()
	f.require(!at.Before(earliest), "%s is %v too early", what, earliest.Sub(at))
	f.require(!at.After(latest), "%s is %v too late", what, at.Sub(latest))
}

// requireTime checks a time exactly, as only a bubble allows.
func (f *fixture) requireTime(what string, at, want time.Time) {
	f.Helper()
	f.requireBetween(what, at, want, want)
}

// requireElapsed checks the time since a moment: exactly in a bubble, and as the least in real time.
func (f *fixture) requireElapsed(since time.Time, want time.Duration) {
	f.Helper()
	got := time.Since(since)
	f.require(got == want || got > want && !f.bubble, "%v have passed, want %v", got, want)
}

// Waiting.

// settle lets all happen that needs no time to pass. Only a bubble can know when
// that is, so in real time it does nothing.
func (f *fixture) settle() {
	if f.bubble {
		synctest.Wait()
	}
}

// sleep lets d pass, and then settles.
func (f *fixture) sleep(d time.Duration) {
	time.Sleep(d)
	f.settle()
}

// eventually lets time pass, in steps of 2 ms, until holds reports true.
func (f *fixture) eventually(what string, holds func() bool) {
	f.Helper()
	testredis.Eventually(f, what, func() bool {
		f.settle()
		return holds()
	})
}

// promptly is eventually for what needs no timer. In a bubble no time may pass.
func (f *fixture) promptly(what string, holds func() bool) {
	f.Helper()
	began := time.Now()
	f.eventually(what, holds)
	f.require(!f.bubble || time.Since(began) == 0, "it took %v until %s", time.Since(began), what)
}

// await waits for done, and then settles.
func (f *fixture) await(what string, done <-chan struct{}) {
	f.Helper()
	select {
	case <-done:
		f.settle()
	case <-time.After(testredis.Patience):
		f.Fatalf("gave up waiting until %s", what)
	}
}

// awaitLeaseEnd waits for the lease to end, and checks why.
func (f *fixture) awaitLeaseEnd(lease *watchlock.Lease, cause error) {
	f.Helper()
	f.await("the lease ends", lease.Context().Done())
	f.requireErrorIs(context.Cause(lease.Context()), cause)
}

// awaitRenewal waits for the lease's next renewal.
func (f *fixture) awaitRenewal(lease *watchlock.Lease) {
	f.Helper()
	before := lease.Deadline()
	f.eventually("the lease is renewed", func() bool {
		f.requireAlive(lease)
		return lease.Deadline().After(before)
	})
}

// mustLockAndListen also lets pass the renewal that a Manager's first lasting hold
// gets once the Manager listens for evictions.
func (f *fixture) mustLockAndListen(mu *watchlock.Mutex) *watchlock.Lease {
	f.Helper()
	lease := f.mustLock(mu).Lease()
	f.sleep(100 * time.Millisecond)
	return lease
}

// awaitWaiters waits until key has n waiters.
func (f *fixture) awaitWaiters(key string, n int) {
	f.Helper()
	m := watchlock.New(f.redis)
	defer m.Close()
	f.eventually("the waiters are queued", func() bool {
		state, err := m.Inspect(f.ctx, key)
		f.requireNoError(err)
		return len(state.Waiters) == n
	})
}

// awaitSameValue waits until key is the same string on every server. A quorum's
// calls return once a majority has answered.
func (f *fixture) awaitSameValue(key string) {
	f.Helper()
	f.promptly("the servers agree", func() bool {
		want := f.redis.Get(f.ctx, key).Val()
		return !slices.ContainsFunc(f.stores, func(store redis.UniversalClient) bool { return store.Get(f.ctx, key).Val() != want })
	})
}

// awaitNoKeys waits for a single server to be empty.
func (f *fixture) awaitNoKeys() {
	f.Helper()
	f.eventually("no key is left", func() bool { return len(f.storedKeys()) == 0 })
}

// What the servers hold.

func (f *fixture) inspect(key string) watchlock.State {
	f.Helper()
	state, err := f.newManager().Inspect(f.ctx, key)
	f.requireNoError(err)
	return state
}

// storedKeys returns a single server's keys, sorted.
func (f *fixture) storedKeys() []string {
	f.Helper()
	keys, err := f.redis.Keys(f.ctx, "*").Result()
	f.requireNoError(err)
	slices.Sort(keys)
	return keys
}

// deleteKey deletes key behind its holder's back.
func (f *fixture) deleteKey(key string) {
	f.Helper()
	for _, store := range f.stores {
		// On a quorum, a grant may still be on its way.
		f.eventually("the key is there to delete", func() bool { return store.Del(f.ctx, key).Val() == 1 })
	}
}

// Concurrent calls.

// A call is a function running in the background.
type call struct {
	fixture *fixture
	done    chan struct{}
	err     error
}

// startCall runs fn in the background, and settles.
func (f *fixture) startCall(fn func() error) *call {
	c := &call{fixture: f, done: make(chan struct{})}
	go func() {
		defer close(c.done)
		c.err = fn()
	}()
	f.settle()
	return c
}

func (f *fixture) startLock(mu *watchlock.Mutex) *call {
	return f.startCall(func() error { return mu.Lock(f.ctx) })
}

func (c *call) awaitResult() error {
	c.fixture.Helper()
	c.fixture.await("the call returns", c.done)
	return c.err
}

func (c *call) returned() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// promptResult is awaitResult for a call that needs no timer. In a bubble no time may pass.
func (c *call) promptResult() error {
	c.fixture.Helper()
	c.fixture.promptly("the call returns", c.returned)
	return c.err
}

// requireBlocked checks that the call is still waiting. A bubble proves that, with
// no time passing; in real time it can only watch for a while.
func (c *call) requireBlocked() {
	c.fixture.Helper()
	if !c.fixture.bubble {
		time.Sleep(100 * time.Millisecond)
	}
	if c.fixture.settle(); c.returned() {
		c.fixture.Fatalf("the call returned (%v), but should still be waiting", c.err)
	}
}

// runEachTenTimes runs each of turns ten times over, all at once.
func (f *fixture) runEachTenTimes(turns ...func() error) {
	f.Helper()
	var group errgroup.Group
	for _, turn := range turns {
		group.Go(func() error {
			for range 10 {
				if err := turn(); err != nil {
					return err
				}
			}
			return nil
		})
	}
	f.requireNoError(group.Wait())
}

// occupancy notices more holders at once than a lock allows.
type occupancy struct {
	limit  int64
	inside atomic.Int64
}

func (o *occupancy) visit(weight int) func(context.Context) error {
	return func(context.Context) error {
		defer o.inside.Add(-int64(weight))
		if n := o.inside.Add(int64(weight)); n > o.limit {
			return fmt.Errorf("%d inside, where the limit is %d", n, o.limit)
		}
		time.Sleep(time.Millisecond)
		return nil
	}
}
