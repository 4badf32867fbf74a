package simulator

import "flag"

var strict = flag.Bool("sim.strict", false, "also run the checks that known faults of the library break")

// knownFaults are those of the library that are yet to be mended. Each switches
// a check off in the runs that can meet it, and nothing else does. Delete an entry
// with its fault.
var knownFaults = []struct {
	check string
	when  func(*History) bool
}{}

func (h *History) excused(check string) bool {
	for _, known := range knownFaults {
		if !*strict && known.check == check && known.when(h) {
			return true
		}
	}
	return false
}
