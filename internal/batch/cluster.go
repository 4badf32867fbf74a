package batch

import (
	"context"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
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

// follow reports whether it took r, to send it on to the node that err names.
// A node's own client follows no redirection and never refreshes the map of slots.
func (s *Sender) follow(r *Request, err error) bool {
	if err == nil || s.cluster == nil || fromServer(err) && Permanent(err) {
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
