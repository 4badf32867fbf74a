package batch

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/backoff"
)

// Cluster is the part of a *redis.ClusterClient that finds its nodes.
type Cluster interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// routeToNodes gives each node lanes of its own, because a cluster pipeline
// waits for its slowest node.
func (s *Sender) routeToNodes(batch []*Request) {
	ctx, cancel := context.WithTimeout(context.Background(), connectTimeout)
	defer cancel()
	var err error
	for _, r := range batch {
		var node *redis.Client
		if err == nil {
			node, err = s.cluster.MasterForKey(ctx, r.Keys[0])
		}
		if err == nil {
			s.laneFor(node, r).add(r)
		} else if r.Withdraw() {
			r.fail(err, false)
		}
	}
}

// dropped reports whether node, which is closed, is a client that go-redis has
// dropped. Those that it still names are closed only with the user's client.
func (s *Sender) dropped(node redis.UniversalClient, key string) bool {
	if node == nil {
		return false
	}
	current, _ := s.cluster.MasterForKey(context.Background(), key)
	return node != current
}

// Primaries returns a bounded client for each server that holds keys.
func (s *Sender) Primaries(ctx context.Context, timeout time.Duration) ([]redis.UniversalClient, error) {
	if s.cluster == nil {
		return []redis.UniversalClient{Bounded(s.client, timeout)}, nil
	}
	var mu sync.Mutex
	var nodes []redis.UniversalClient
	err := s.cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		nodes = append(nodes, node.WithTimeout(timeout))
		return nil
	})
	return nodes, err
}

// Subscriber returns a bounded client to subscribe on. In a cluster that is the
// primary of key, or any node if key is "". The caller must not close it.
func (s *Sender) Subscriber(key string, timeout time.Duration) (redis.UniversalClient, error) {
	if s.cluster == nil {
		return Bounded(s.client, timeout), nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	if key == "" {
		key = backoff.Random(time.Hour).String()
	}
	node, err := s.cluster.MasterForKey(ctx, key)
	if err != nil {
		return nil, err
	}
	return node.WithTimeout(timeout), nil
}

// follow reports whether it took r, to send it on to the node that err names.
// A node's own client follows no redirection and never refreshes the map of slots.
func (s *Sender) follow(r *Request, err error) bool {
	if err == nil || s.cluster == nil || classify(err) == permanent {
		return false
	}
	s.cluster.ReloadState(context.Background()) // does not wait

	_, moved := redis.IsMovedError(err)
	target, ask := redis.IsAskError(err)
	switch {
	case r.redirected || !moved && !ask:
		return false
	case r.Replicas == 0:
		r.redirected = true
		s.laneFor(nil, r).add(r) // the cluster client follows both
	case moved:
		// The cluster client would send WAIT to any node. The caller's next
		// request finds the new one in the refreshed map.
		return false
	default:
		// Finding the node can take I/O, which must not hold up the rest of the batch.
		s.tasks.Go(func() { s.sendAsking(r, target, err) })
	}
	return true
}

// sendAsking sends r to the node at addr, which is importing its slot.
func (s *Sender) sendAsking(r *Request, addr string, redirection error) {
	node := s.masterAt(addr)
	if node == nil {
		r.fail(redirection, false)
		return
	}
	r.redirected, r.asking = true, true
	s.laneFor(node, r).add(r)
}

func (s *Sender) masterAt(addr string) *redis.Client {
	ctx, cancel := context.WithTimeout(context.Background(), connectTimeout)
	defer cancel()
	var found atomic.Pointer[redis.Client]
	// On an error nothing is found, and the caller reports the redirection.
	_ = s.cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
		if node.Options().Addr == addr {
			found.Store(node)
		}
		return nil
	})
	return found.Load()
}
