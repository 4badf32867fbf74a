package batch

import (
	"context"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// idleConnections counts those that client's next pipelines may be given.
func idleConnections(client redis.UniversalClient) int {
	stats := client.PoolStats()
	if stats.PipelineStats != nil {
		return int(stats.PipelineStats.IdleConns)
	}
	return int(stats.IdleConns)
}

// sweep pings all of node's idle connections at once, in the background.
// Connections go silent together, as when a NAT forgets them, and go-redis drops
// one only when it times out. One by one, each would cost the caller a try.
func (rt *route) sweep(node *redis.Client, timeout time.Duration) {
	if !rt.sweeping.CompareAndSwap(false, true) {
		return
	}
	rt.sender.tasks.Go(func() {
		defer rt.sweeping.Store(false)
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		bounded := node.WithTimeout(timeout)
		var pings sync.WaitGroup
		for range idleConnections(node) {
			pings.Go(func() {
				pipe := bounded.Pipeline()
				queue(ctx, pipe, "ping")
				_, _ = pipe.Exec(ctx) // any reply keeps the connection, even an ACL's refusal
			})
		}
		pings.Wait()
	})
}

// redialSentinel has a Sentinel client give up a sentinel that is frozen.
//
// go-redis asks one sentinel before each dial, and turns to the others only if
// that lookup fails before the dial's deadline. With default options it never
// does, so this dials once with no deadline. Only the client's own timeouts, or
// its Close, can end that dial, and so the Manager's Close does not wait for it.
func (s *Sender) redialSentinel(node *redis.Client) {
	options := node.Options()
	if options.Addr != "FailoverClient" || !s.redialing.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer s.redialing.Store(false)
		if conn, err := options.Dialer(context.Background(), options.Network, options.Addr); err == nil {
			_ = conn.Close() // nothing was written
		}
	}()
}
