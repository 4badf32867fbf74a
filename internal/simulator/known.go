package simulator

import (
	"flag"
	"slices"
)

var strict = flag.Bool("sim.strict", false, "also run the checks that known faults of the library break")

// knownFaults are those of the library that are yet to be mended. Each switches
// a check off in the runs that can meet it, and nothing else does. Delete an entry
// with its fault.
var knownFaults = []struct {
	check string
	when  func(*History) bool
}{
	{"clean-up", withFault(ReadOnly, NoReplicas, Misconf)}, // the release hides a refusal, and a failed waiter keeps its place
	{"timely return", slowToRollBack},                      // TryLock's rollback adds a request's timeout to its five seconds
}

func withFault(kinds ...*FaultKind) func(*History) bool {
	return func(h *History) bool {
		return slices.ContainsFunc(h.Faults, func(f Fault) bool { return slices.Contains(kinds, f.Kind) })
	}
}

func slowToRollBack(h *History) bool {
	return slices.ContainsFunc(h.Calls, func(c *Call) bool {
		return c.Action.mode != takesNothing && !c.Action.waits && c.Err != nil && c.Returned-c.Began > h.bounds.call
	})
}

func (h *History) excused(check string) bool {
	for _, known := range knownFaults {
		if !*strict && known.check == check && known.when(h) {
			return true
		}
	}
	return false
}
