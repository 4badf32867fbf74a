package watchlock

import (
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/protocol"
	"github.com/watchlock/watchlock/internal/pubsub"
)

// A listener is a Manager's one subscription to each server. Waiters, watches and
// holders share it, and for all of them a message is only a hint that saves time.
type listener struct {
	channel       string // the Manager's own
	subscriptions []*pubsub.Subscription
}

func (l *listener) init(m *Manager) {
	l.channel = protocol.NewChannel()
	for i, server := range m.servers.Senders {
		l.subscriptions = append(l.subscriptions, pubsub.New(m.life, m.servers.Tasks(i), pubsub.Config{
			Channels: []string{l.channel, protocol.EvictionChannel},
			// Every cluster node hears every message. One is picked anew for each
			// connection, so a frozen node is not tried for ever.
			Client: func(timeout time.Duration) (redis.UniversalClient, error) { return server.Subscriber("", timeout) },
			OnMessage: func(payload string) {
				if key, ok := protocol.ParseChange(payload); ok {
					m.watches.refresh(key)
				} else if hint, ok := protocol.ParseEviction(payload); ok {
					m.holders.recheck(hint)
				} else {
					m.waitlist.deliver(payload)
				}
			},
			OnLive: func() {
				m.waitlist.refreshAll()
				m.watches.refreshAll()
				m.tasks.Go(m.holders.recheckAll) // there may be a million
			},
		}))
	}
}

func (l *listener) join() {
	for _, s := range l.subscriptions {
		s.Join()
	}
}

func (l *listener) leave() {
	for _, s := range l.subscriptions {
		s.Leave()
	}
}
