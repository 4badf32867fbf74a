package watchlock

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/watchlock/watchlock/internal/protocol"
)

const (
	// listenAfter spares a process whose holds are all brief the subscription.
	listenAfter = 25 * time.Millisecond
	// stillHoldingEvery is how often a Manager that listens checks that it has a hold.
	stillHoldingEvery = time.Second
)

// holders finds a Manager's held leases when an operator's eviction is announced,
// and keeps the Manager listening for that while it has any.
type holders struct {
	listener  *listener
	unmatched atomic.Int64 // how many evictions found no lease here

	mu        sync.Mutex
	leases    map[protocol.Hint]*Lease
	timer     *time.Timer
	timerSet  bool
	listening bool
}

func (hs *holders) add(lease *Lease) {
	hint := protocol.HintOf(lease.token)
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if hs.leases == nil {
		hs.leases = map[protocol.Hint]*Lease{}
		hs.timer = time.AfterFunc(listenAfter, hs.review)
	} else if !hs.timerSet {
		hs.timer.Reset(listenAfter)
	}
	hs.leases[hint], hs.timerSet = lease, true
}

func (hs *holders) remove(lease *Lease) {
	hint := protocol.HintOf(lease.token)
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if hs.leases[hint] == lease {
		delete(hs.leases, hint)
	}
}

// review starts or stops listening. It runs from a timer, so that a hold itself costs neither.
func (hs *holders) review() {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	holding := len(hs.leases) > 0
	if holding && !hs.listening {
		hs.listener.join()
	} else if !holding && hs.listening {
		hs.listener.leave()
	}
	if hs.listening, hs.timerSet = holding, holding; holding {
		hs.timer.Reset(stillHoldingEvery)
	}
}

func (hs *holders) recheck(hint protocol.Hint) {
	hs.mu.Lock()
	lease := hs.leases[hint]
	if lease == nil {
		hs.unmatched.Add(1) // under the mutex, so that a lease that is added next sees it
	}
	hs.mu.Unlock()
	if lease != nil {
		recheck(lease)
	}
}

// recheckAll makes up for the evictions that were announced while nobody listened.
func (hs *holders) recheckAll() {
	hs.mu.Lock()
	leases := slices.Collect(maps.Values(hs.leases))
	hs.mu.Unlock()
	for _, lease := range leases {
		recheck(lease)
	}
}
