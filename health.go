package watchlock

import (
	"fmt"
	"sync"
)

// maxOverdueCauses bounds what is remembered of holds that are never released.
const maxOverdueCauses = 16

// health counts the holds that were lost over a TTL ago, and have not been released.
type health struct {
	mu      sync.Mutex
	overdue int
	causes  map[string]error // of the first few, by token
}

func (h *health) add(token string, cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.overdue++; h.causes == nil {
		h.causes = map[string]error{}
	}
	if len(h.causes) < maxOverdueCauses {
		h.causes[token] = cause
	}
}

func (h *health) remove(token string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.overdue--
	delete(h.causes, token)
}

func (h *health) check() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.overdue == 0 {
		return nil
	}
	example := ErrLost
	for _, example = range h.causes {
		break
	}
	return fmt.Errorf("watchlock: work is still running a TTL after losing its lock (holds: %d): %w", h.overdue, example)
}
