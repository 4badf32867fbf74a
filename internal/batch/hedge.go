package batch

import (
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// sendHedged runs an urgent batch on the user's pool. If that is overdue, or has
// no connection to give, it also runs the batch on a connection of its own.
func (rt *route) sendHedged(node *redis.Client, batch []*Request, overdue time.Duration) {
	finished, rescued := make(chan struct{}), make(chan struct{})
	hedge := sync.OnceFunc(func() {
		if rt.hedge(node, batch) {
			close(rescued)
		}
	})
	rt.sender.tasks.Go(func() {
		defer close(finished)
		took, succeeded := rt.sendPooled(node, batch, overdue, hedge)
		select {
		case <-rescued: // the pool was slow, not the link, so the next hedge must be as early
		default:
			rt.noteTrip(took, succeeded)
		}
	})
	select {
	case <-finished:
		return
	case <-time.After(overdue):
		rt.sender.tasks.Go(hedge)
	}
	// After a rescue the lane goes on, or a few stuck batches would stop it.
	select {
	case <-finished:
	case <-rescued:
	}
}

// hedge runs copies of batch on a new connection, and reports whether any succeeded.
//
// Only a success is passed on. This connection lacks the user's hooks, which may
// rename keys or lead to another server, so a refusal here proves nothing.
func (rt *route) hedge(node *redis.Client, batch []*Request) (rescued bool) {
	client := redis.NewClient(shortLived(*node.Options()))
	defer client.Close()
	copies := make([]*Request, len(batch))
	for i, r := range batch {
		// A copy follows no redirection, and so is done when run returns.
		copies[i] = &Request{Call: r.Call, Keys: r.Keys, Token: r.Token, hedged: true, redirects: maxRedirects, Done: func(result Result) {
			if result.Reply == int64(1) && result.Acks >= r.Replicas {
				rescued = true
				r.report(result)
			}
		}}
	}
	rt.run(client, copies, func(error) {})
	return rescued
}

// shortLived returns options for a client that dials once, only on demand, and
// shares no state with the user's.
func shortLived(options redis.Options) *redis.Options {
	options.DialTimeout, options.DialerRetries = connectTimeout, 1
	options.MinIdleConns, options.PipelineMinIdleConns = 0, 0
	options.ClientSideCache, options.ClientSideCacheConfig, options.CommandMetadata = nil, nil, nil
	options.PushNotificationProcessor = nil
	options.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	return &options
}
