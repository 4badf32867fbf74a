//go:build unix

package supervise

import (
	"testing"
	"time"
)

func TestKillComesBeforeTheKeyCanExpire(t *testing.T) {
	now, grace := time.Now(), 4*time.Second
	for _, deadline := range []time.Time{now.Add(-time.Minute), now.Add(-time.Second), now, now.Add(time.Minute)} {
		if at := killTime(now, deadline, grace); !at.Before(deadline.Add(grace)) || !at.Before(now.Add(grace)) {
			t.Errorf("with the deadline in %v, SIGKILL comes in %v", deadline.Sub(now), at.Sub(now))
		}
	}
}
