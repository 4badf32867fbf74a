package watchlock_test

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"go.uber.org/goleak"

	"github.com/watchlock/watchlock/internal/bubble"
	"github.com/watchlock/watchlock/internal/memnet"
	"github.com/watchlock/watchlock/internal/testredis"
)

// This file has the places where a test can run. Each is a subtest, so -run picks them:
//
//	go test -run Test/bubble .            # the bubbles, but for those nested in a table
//	go test -run Test/conformance .       # the properties that hold on every deployment
//	REDIS_SERVER=PROGRAM go test -run Test/conformance-redis -parallel 2 . # on one slow server
//
// A bubble (see testing/synctest) has miniredis, connections in memory and a clock
// that moves only when every goroutine is blocked. A round trip takes no time there
// unless a proxy delays it. A goroutine that waits for a sync.Mutex stops that
// clock, and go-redis holds one while a subscription connects: do not close a
// Manager while a proxy delays or drops that handshake.

func TestMain(m *testing.M) {
	logging.Disable()
	if addr := os.Getenv(childAddrVariable); addr != "" {
		runChild(addr)
		return
	}
	_ = flag.Set("test.parallel", "24") // tests on real servers mostly wait for TTLs; a flag still overrides this
	status := m.Run()
	sharedServers.Close()
	if status != 0 {
		os.Exit(status)
	}
	if err := goleak.Find(); err != nil {
		log.Fatal(err)
	}
}

// inBubble runs test in a bubble with one server.
func inBubble(t *testing.T, test func(*fixture)) { runInBubble(t, "bubble", startMiniredis, test) }

// inQuorumBubble runs test in a bubble with a quorum of three servers.
func inQuorumBubble(t *testing.T, test func(*fixture)) {
	runInBubble(t, "quorum-bubble", startMiniredisQuorum, test)
}

// onRedis runs test on a real server of its own.
func onRedis(t *testing.T, test func(*fixture)) {
	t.Parallel()
	runInRealTime(t, "redis", startRedis, test)
}

// inBubbleAndOnRedis is for a test that also shows something of a real server or its sockets.
func inBubbleAndOnRedis(t *testing.T, test func(*fixture)) {
	inBubble(t, test)
	onRedis(t, test)
}

// inQuorumBubbleAndOnRedis is inBubbleAndOnRedis for a quorum of three servers.
func inQuorumBubbleAndOnRedis(t *testing.T, test func(*fixture)) {
	inQuorumBubble(t, test)
	t.Parallel()
	runInRealTime(t, "quorum", startRedisQuorum, test)
}

// onEveryDeployment makes test part of the conformance suite. The real servers are
// shared, so it must keep to keys that contain the fixture's.
func onEveryDeployment(t *testing.T, test func(*fixture)) {
	runInBubble(t, "conformance-quorum-bubble", startMiniredisQuorum, test)
	onEveryDeploymentButQuorum(t, test)
	runInRealTime(t, "conformance-quorum", sharedQuorum, test)
}

// onEveryDeploymentButQuorum is for what needs a queue or a fence, which a quorum lacks.
func onEveryDeploymentButQuorum(t *testing.T, test func(*fixture)) {
	runInBubble(t, "conformance-bubble", startMiniredis, test)
	t.Parallel()
	runInRealTime(t, "conformance-redis", sharedRedis, test)
	runInRealTime(t, "conformance-cluster", sharedCluster, test)
	runInRealTime(t, "conformance-sentinel", sharedSentinel, test)
}

// runInBubble is not parallel. A bubble never idles, so it would take the
// processor from tests whose leases run in real time.
func runInBubble(t *testing.T, name string, start func(testing.TB) deployment, test func(*fixture)) {
	t.Run(name, func(t *testing.T) {
		bubble.Test(t, func(t *testing.T) {
			// The clock stops when the test ends, so goroutines that sleep must end first.
			t.Cleanup(func() { time.Sleep(time.Minute) })
			test(newFixture(t, start(t)))
		})
	})
}

func runInRealTime(t *testing.T, name string, start func(testing.TB) deployment, test func(*fixture)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(newFixture(t, start(t)))
	})
}

// A deployment is one or more running servers.
type deployment struct {
	servers []server // empty for Cluster and Sentinel
	quorum  bool
	bubble  bool
	connect func() []redis.UniversalClient // a new client for each of a quorum's servers, or else one
}

// A server is one that clients connect to directly.
type server struct {
	addr         string
	dialInMemory func() net.Conn // nil for a real server
}

func (s server) clientOptions() *redis.Options {
	if s.dialInMemory == nil {
		return &redis.Options{Addr: s.addr}
	}
	return &redis.Options{
		Addr:   s.addr,
		Dialer: func(context.Context, string, string) (net.Conn, error) { return s.dialInMemory(), nil },
		// A wait for a connection takes a timer from a global pool, which no bubble may use.
		PoolSize: 1000, PipelinePoolSize: 1000,
	}
}

// deploymentOf returns a single server, or a quorum of several.
func deploymentOf(servers ...server) deployment {
	return deployment{
		servers: servers, quorum: len(servers) > 1, bubble: servers[0].dialInMemory != nil,
		connect: func() (clients []redis.UniversalClient) {
			for _, s := range servers {
				clients = append(clients, redis.NewClient(s.clientOptions()))
			}
			return clients
		},
	}
}

func startMiniredis(t testing.TB) deployment { return deploymentOf(startMiniredisServer(t, 1)) }

func startMiniredisQuorum(t testing.TB) deployment {
	return deploymentOf(startMiniredisServer(t, 1), startMiniredisServer(t, 2), startMiniredisServer(t, 3))
}

// startMiniredisServer opens no socket. The port only tells one server from another.
func startMiniredisServer(t testing.TB, port int) server {
	mini := miniredis.NewMiniRedis()
	mini.ClockTTL(true)
	// Dial starts the server without a listener, but its pipe has no buffer for a pipeline.
	unbuffered, err := mini.Dial()
	if err != nil {
		t.Fatal(err)
	}
	_ = unbuffered.Close()
	t.Cleanup(mini.Close)
	serve := mini.Server().ServeConn
	return server{addr: fmt.Sprint("127.0.0.1:", port), dialInMemory: func() net.Conn {
		near, far := memnet.Pipe()
		serve(far)
		return near
	}}
}

func startRedis(t testing.TB) deployment { return deploymentOf(startRedisServer(t)) }

func startRedisQuorum(t testing.TB) deployment {
	return deploymentOf(startRedisServer(t), startRedisServer(t), startRedisServer(t))
}

func startRedisServer(t testing.TB) server { return server{addr: testredis.Start(t).Addr} }

func startCluster(t testing.TB) deployment {
	cluster := testredis.StartCluster(t)
	return deployment{connect: func() []redis.UniversalClient {
		return []redis.UniversalClient{redis.NewClusterClient(cluster.Options())}
	}}
}

func startSentinel(t testing.TB) deployment {
	sentinel := testredis.StartSentinel(t, time.Hour)
	return deployment{connect: func() []redis.UniversalClient {
		return []redis.UniversalClient{redis.NewFailoverClient(sentinel.Options())}
	}}
}

// The conformance suite's deployments start when a test first needs them.
var (
	sharedServers  testredis.Keeper
	sharedRedis    = testredis.Share(&sharedServers, startRedis)
	sharedCluster  = testredis.Share(&sharedServers, startCluster)
	sharedSentinel = testredis.Share(&sharedServers, startSentinel)
	sharedQuorum   = testredis.Share(&sharedServers, startRedisQuorum)
)
