package watchlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/batch"
	"github.com/watchlock/watchlock/internal/tasks"
)

const closeTimeout = 8 * time.Second

// A Manager makes locks, and renews those that are held. Its locks share round
// trips and one subscription, so a process needs only one for each deployment.
// It is safe for concurrent use.
type Manager struct {
	servers  []*batch.Sender
	quorum   bool
	defaults *settings
	err      error // why the clients cannot be used

	life     context.Context // ends when Close is called
	close    context.CancelFunc
	tasks    tasks.Group
	watchdog watchdog
	waitlist waitlist
	events   eventQueue
	timers   timerPool
	inboxes  inboxPool
}

// New returns a Manager for a single server, Sentinel or Redis Cluster. The
// options are defaults for its locks. New does no I/O; a bad client or option is
// reported by the first acquire. The client stays the caller's to close.
func New(client redis.UniversalClient, opts ...Option) *Manager {
	return newManager([]redis.UniversalClient{client}, false, opts)
}

func newManager(clients []redis.UniversalClient, quorum bool, opts []Option) *Manager {
	m := &Manager{quorum: quorum}
	m.life, m.close = context.WithCancel(context.Background())
	m.waitlist.manager = m
	for _, client := range clients {
		server, err := batch.NewSender(client, &m.tasks, m.life.Done())
		if err != nil {
			m.err = err
			break
		}
		m.servers = append(m.servers, server)
	}
	if m.err == nil && quorum {
		m.err = checkQuorum(clients)
	}
	m.defaults = m.newSettings(defaultOptions(), opts)
	return m
}

// checkSupport reports why the Manager's servers cannot give what s asks for.
func (m *Manager) checkSupport(s *settings) error {
	switch {
	case m.err != nil:
		return m.err
	case m.quorum && s.fencing:
		return errors.New("WithFencing is not sound on a quorum: independent servers share no counter or clock")
	case m.quorum && s.replicas > 0:
		return errors.New("WithReplicas is not supported on a quorum: its servers take the place of replicas")
	case s.replicas > 0:
		if err := m.servers[0].CheckReplicas(); err != nil {
			return fmt.Errorf("WithReplicas: %w", err)
		}
	}
	return nil
}

// Close fails waiters and ends leases with [ErrClosed], finishes pending
// clean-ups, and stops the Manager's goroutines. It reports an error if some
// are still busy after eight seconds.
//
// Close deletes no held key, since work may still be running under it. But
// renewal stops, so that work has only until its [Lease.Deadline]: close after
// the workers have returned. A later Unlock still releases.
func (m *Manager) Close() error {
	m.close()
	m.watchdog.close()
	for _, live := range m.watchdog.live() {
		live.hold.lease.end(ErrClosed)
	}
	if !m.tasks.Wait(closeTimeout) {
		return fmt.Errorf("watchlock: Redis or an observer is still busy %v after Close", closeTimeout)
	}
	return nil
}

func (m *Manager) closed() bool { return m.life.Err() != nil }
