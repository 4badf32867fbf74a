package simulator

import (
	"slices"
	"strings"
	"time"
)

// checkCleanUp: a failed call, or a hold that was let go, leaves no token and no
// place in a queue. That takes a few round trips or, if faults pass while the
// release is still being repeated, the recovery time after them.
func checkCleanUp(h *History, fail failFunc) {
	for _, c := range h.Calls {
		if c.Action.mode == takesNothing || h.owner(c.Label) != c {
			continue
		}
		first := h.Calls[slices.IndexFunc(h.Calls, func(other *Call) bool { return other.Label == c.Label })]
		if first != c && c.Shared {
			continue // the last to begin may not be the last to finish
		}
		due := c.finished() + h.bounds.prompt
		if !h.calm(c.Worker, first.Began, due) {
			due = h.recovered(c.Worker, c.finished())
			if first != c || due > c.finished()+c.Options.TTL || h.lives[c.Worker].closed < due {
				continue
			}
		}
		owned := func(e entry) bool { return label(e.stored) == c.Label && e.stored == token(e.stored) }
		for _, key := range c.Keys {
			for server, r := range h.truth[key] {
				if s := r.at(due).state(due); count(s.holders, owned)+count(s.waiters, owned) > 0 {
					fail(due, "%v was over at %v, but its token is still at %q on s%d", c, c.finished(), key, server)
				}
			}
		}
	}
}

// recovered returns the first time at which the worker has had the recovery time
// since the given one, with no fault.
func (h *History) recovered(worker int, since time.Duration) time.Duration {
	for _, s := range h.lives[worker].disturbed {
		if s.from <= since+h.bounds.recovery {
			since = max(since, s.to)
		}
	}
	return since + h.bounds.recovery
}

// checkQuiet: every routine ends, and then no key, goroutine, request or connection is left.
func checkQuiet(h *History, fail failFunc) {
	if len(h.leftovers) > 0 {
		fail(h.End+h.bounds.quiet, "%s", strings.Join(h.leftovers, "\n"))
	}
}
