//go:build unix

package main

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/watchlock/watchlock"
)

// stop ends the whole group, whether or not its leader is still there.
func (c *child) stop(lease *watchlock.Lease, grace time.Duration) {
	if c.stopped {
		return
	}
	c.stopped = true
	if killAt := killTime(time.Now(), lease.Deadline(), grace); time.Now().Before(killAt) {
		c.signal(unix.SIGTERM)
		c.signal(unix.SIGCONT) // a stopped process would not act on it
		if c.awaitEmptyGroup(killAt) {
			return
		}
	}
	c.signal(unix.SIGKILL)
	c.awaitEmptyGroup(time.Now().Add(min(grace/4, time.Second)))
}

// killTime leaves the last quarter of the grace for SIGKILL to take effect. The
// key lasts for one grace past the deadline, which a revocation comes before.
func killTime(now, deadline time.Time, grace time.Duration) time.Time {
	return now.Add(min(deadline.Sub(now), 0) + grace - grace/4)
}

// awaitEmptyGroup polls, since only a parent is told of a process's end.
func (c *child) awaitEmptyGroup(until time.Time) bool {
	for {
		if c.reap(); c.ended && unix.Kill(-c.pid, 0) != nil {
			return true
		}
		left := time.Until(until)
		if left <= 0 {
			return false
		}
		time.Sleep(min(left, 10*time.Millisecond))
	}
}
