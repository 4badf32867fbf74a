package simulator

import (
	"flag"
	"slices"
)

var strict = flag.Bool("sim.strict", false, "also run the checks that known faults of the library break")

// knownFaults are those of the library that are yet to be mended. Each switches
// a check off in the runs that can meet it, and nothing else does. Delete a line
// with its fault.
var knownFaults = []struct {
	check string
	when  func(*History) bool
}{
	{"true ErrLost", withFault()},                                    // a release that arrives after the key has expired
	{"true Release", withFault()},                                    // nil for any token after a lost reply
	{"harmless refusal", releasesAWaiter},                            // the waiter loses its place
	{"order of arrival", releasesAWaiter},                            // likewise
	{"persistence", withFault(OutOfMemory)},                          // Lead returns
	{"clean-up", withFault(TryAgain, ReadOnly, NoReplicas, Misconf)}, // a failed waiter keeps its place
}

// withFault matches the runs that have one of these kinds of fault or, with none given, any.
func withFault(kinds ...*FaultKind) func(*History) bool {
	return func(h *History) bool {
		return slices.ContainsFunc(h.Faults, func(f Fault) bool { return kinds == nil || slices.Contains(kinds, f.Kind) })
	}
}

func releasesAWaiter(h *History) bool {
	return slices.ContainsFunc(h.Calls, func(c *Call) bool { return c.Action == Release && c.Target == AWaiter })
}

func (h *History) excused(check string) bool {
	for _, known := range knownFaults {
		if !*strict && known.check == check && known.when(h) {
			return true
		}
	}
	return false
}
