package batch

import (
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/tasks"
)

// A Sender sends requests through one client.
type Sender struct {
	client  redis.UniversalClient
	cluster Cluster // nil unless client is one
	router  *lane   // finds each request's cluster node, which can take I/O
	tasks   *tasks.Group
	closing <-chan struct{}
	probe   probe

	mu    sync.Mutex
	lanes map[route]*lane
}

// A route holds the requests that may wait for one another.
type route struct {
	client   redis.UniversalClient // a cluster node, or nil for the Sender's own
	urgent   bool
	replicas int
}

// NewSender returns a Sender whose goroutines are counted in group. They end
// when idle, and at once when idle after closing is closed.
func NewSender(client redis.UniversalClient, group *tasks.Group, closing <-chan struct{}) (*Sender, error) {
	if v := reflect.ValueOf(client); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, errors.New("the Redis client is nil")
	}
	s := &Sender{client: client, tasks: group, closing: closing, lanes: map[route]*lane{}}
	switch c := client.(type) {
	case interface{ GetShardClients() []*redis.Client }:
		return nil, errors.New("a Ring client moves keys when a shard dies, which would make two holders; " +
			"use a single, Sentinel or Cluster client")
	case interface{ ActiveDatabaseID() int }:
		return nil, errors.New("a MultiDB client switches between independent databases, which would make two holders; " +
			"use a quorum")
	case Cluster:
		s.cluster = c
		s.router = newLane(s, s.routeToNodes)
	case *redis.Client:
		s.probe.client, s.probe.tasks = c, group
	}
	return s, nil
}

// Client returns the client that the Sender was made with.
func (s *Sender) Client() redis.UniversalClient { return s.client }

// CheckReplicas reports why Call.Replicas cannot be used, if it cannot. WAIT
// counts only the writes of its own connection, so it must follow them there.
func (s *Sender) CheckReplicas() error {
	if _, single := s.client.(*redis.Client); single || s.cluster != nil {
		return nil
	}
	return fmt.Errorf("a client of type %T may send WAIT to another connection; pass a *redis.Client or *redis.ClusterClient", s.client)
}

// Send queues r. It never blocks.
func (s *Sender) Send(r *Request) {
	if s.router != nil {
		s.router.add(r)
		return
	}
	s.laneFor(nil, r).add(r)
}

func (s *Sender) laneFor(node redis.UniversalClient, r *Request) *lane {
	to := route{node, r.Urgent, r.Replicas}
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.lanes[to]
	if l == nil {
		l = newLane(s, func(batch []*Request) { s.send(to, batch) })
		s.lanes[to] = l
	}
	return l
}

// Bounded returns a view of client whose reads and writes take at most timeout.
// go-redis ignores contexts once a command is in flight, and its own timeouts
// may be off. The view shares the client's connections and hooks. Other types
// of client are returned as they are.
func Bounded(client redis.UniversalClient, timeout time.Duration) redis.UniversalClient {
	if single, ok := client.(*redis.Client); ok {
		return single.WithTimeout(timeout)
	}
	return client
}
