package watchlock

import (
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
)

// NewQuorum returns a Manager whose locks are held on a majority of independent
// servers, by the Redlock algorithm. Use three or five. A dead or frozen
// minority costs no time, but a server that restarts without its data must stay
// away for the longest TTL or minimum hold in use.
//
// Waiters poll, in no particular order. [WithFencing], [WithReplicas],
// [RWMutex] and [Semaphore] are refused.
func NewQuorum(clients []redis.UniversalClient, opts ...Option) *Manager {
	return newManager(clients, true, opts)
}

// checkQuorum refuses a server that is named twice, which would vote twice.
func checkQuorum(clients []redis.UniversalClient) error {
	if len(clients) == 0 {
		return errors.New("a quorum needs at least one client")
	}
	seen := map[string]int{}
	for i, client := range clients {
		name := fmt.Sprintf("%p", client)
		// Every Sentinel client has the same placeholder for an address.
		if single, ok := client.(*redis.Client); ok && single.Options().Addr != "FailoverClient" {
			name = single.String()
		}
		if first, twice := seen[name]; twice {
			return fmt.Errorf("clients %d and %d of the quorum are for the same server", first, i)
		}
		seen[name] = i
	}
	return nil
}
