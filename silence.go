package watchlock

import (
	"sync/atomic"
	"time"
)

// A silence measures how long Redis has answered none of the requests that were
// made through one Mutex value. Its times count from the watchdog's epoch.
type silence struct {
	since atomic.Int64 // one more than when the first of them was made, or 0 if there is none
}

// begin does nothing during a silence.
func (s *silence) begin(now time.Duration) { s.since.CompareAndSwap(0, int64(now)+1) }

func (s *silence) end() { s.since.Store(0) }

func (s *silence) length(now time.Duration) time.Duration {
	if since := s.since.Load(); since != 0 {
		return now - time.Duration(since-1)
	}
	return 0
}
