package endpoint

import (
	"context"
	"errors"
	"slices"

	"github.com/redis/go-redis/v9"
)

// CheckScan returns an error if SCAN would show only a part of the keys.
func (d *Deployment) CheckScan(ctx context.Context) error {
	for i, e := range d.Endpoints {
		switch {
		case e.Topology == Proxy:
			return errors.New("a proxy cannot be scanned: run list on each server behind it")
		case e.Topology == Single && partOfCluster(ctx, d.Clients[i]):
			return errors.New("this is one node of a cluster, and has only some of the locks: write redis+cluster://")
		}
	}
	return nil
}

// partOfCluster reports false for a cluster whose one primary has every slot.
func partOfCluster(ctx context.Context, client redis.UniversalClient) bool {
	slots, err := client.ClusterSlots(ctx).Result()
	if redis.IsPermissionError(err) {
		return inClusterMode(ctx, client)
	}
	return slices.ContainsFunc(slots, func(s redis.ClusterSlot) bool { return s.Nodes[0].Addr != slots[0].Nodes[0].Addr })
}

// inClusterMode asks with HELLO, which no ACL can refuse.
func inClusterMode(ctx context.Context, client redis.UniversalClient) bool {
	hello := redis.NewMapStringInterfaceCmd(ctx, "hello")
	return client.Process(ctx, hello) == nil && hello.Val()["mode"] == "cluster"
}
