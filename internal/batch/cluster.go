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

// follow reports whether it sent r on to the node that err names. A node's own
// client follows no redirection and never refreshes the map of slots.
func (s *Sender) follow(r *Request, err error) bool {
	if err == nil || s.cluster == nil || fromServer(err) && Permanent(err) {
		return false
	}
	s.cluster.ReloadState(context.Background()) // does not wait

	_, moved := redis.IsMovedError(err)
	target, ask := redis.IsAskError(err)
	var node redis.UniversalClient // nil is the cluster client, which follows both
	switch {
	case r.redirected || !moved && !ask:
		return false
	case r.Replicas == 0:
	case moved:
		// The cluster client would send WAIT to any node. The caller's next
		// request finds the new one in the refreshed map.
		return false
	default:
		master := s.masterAt(target)
		if master == nil {
			return false
		}
		node, r.asking = master, true
	}
	r.redirected = true
	s.laneFor(node, r).add(r)
	return true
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
