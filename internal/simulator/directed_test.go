package simulator

import (
	"fmt"
	"slices"
	"testing"
	"time"
)

// once is a worker that takes one step.
func once(step Step) Worker { return Worker{Routines: [][]Step{{step}}} }

func TestAKilledHolderBlocksItsKeyForOneTTL(t *testing.T) {
	key := []string{"k"}
	h := Run(t, Scenario{
		Workers: []Worker{
			once(Step{Action: Lock, Keys: key, Work: time.Hour}),
			once(Step{Action: Lock, Keys: key, At: time.Second}),
		},
		Faults: []Fault{{Kind: Kill, At: 2 * time.Second, Workers: []int{0}}},
	})
	if gap := h.Holds[1].Acquired - h.Holds[0].Acquired; gap.Round(100*time.Millisecond) != 20*time.Second {
		t.Errorf("the waiter entered %v after the holder, want 20s:\n%s", gap, h.Timeline())
	}
}

func TestAHoldCostsOneRequestForEachServerAndThirdOfATTL(t *testing.T) {
	h := Run(t, Scenario{Servers: 3, Workers: []Worker{once(Step{Action: Lock, Keys: []string{"k"}, Work: 2 * time.Minute})}})
	if n := h.RequestsBetween(30*time.Second, 90*time.Second); n != 3*(9+30) {
		t.Errorf("three TTLs took %d requests, want 9 renewals and 30 pings of the subscription for each server", n)
	}
}

// A fault that did nothing would let every check pass.
func TestEveryFaultIsFelt(t *testing.T) {
	key := []string{"k"}
	results := func(faults ...Fault) (results []string) {
		h := Run(t, Scenario{Faults: faults, Workers: []Worker{
			once(Step{Action: Lock, Keys: key, Work: 2200 * time.Millisecond}),
			once(Step{Action: Lock, Keys: key, At: time.Second / 2}),
			once(Step{Action: TryLock, Keys: key, At: 4 * time.Second}),
		}})
		for _, c := range h.Calls {
			results = append(results, fmt.Sprint(c.Returned, c.Err))
		}
		return results
	}
	usual := results()
	for _, kind := range faultKinds {
		f := Fault{Kind: kind, At: 2100 * time.Millisecond, For: 21 * time.Second, Delay: 10 * time.Second}
		if slices.Equal(results(f), usual) {
			t.Errorf("%s changed nothing: %q", kind.Name, usual)
		}
	}
}
