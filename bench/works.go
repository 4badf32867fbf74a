package main

import "time"

// A work is one table of the report. Its first entrant is compared with the best of its rivals.
type work struct {
	name, title string
	metrics     []metric
	entrants    []entrant
}

type metric struct {
	name          string
	lowerIsBetter bool
}

// figures has a value for each of a work's metrics.
type figures []float64

type entrant struct {
	name  string
	floor bool // shown for scale, and no rival
	run   func(addr string) (figures, error)
}

const defaultTTL = 20 * time.Second

var (
	cycleMetrics      = []metric{{"cycles/s", false}}
	contentionMetrics = []metric{{"worst wait ms", true}, {"acquisitions/s", false}}
	heldMetrics       = []metric{
		{"lost", true}, {"goroutines", true}, {"bytes/lock", true}, {"client µs/lock/s", true}, {"server µs/lock/s", true},
	}
)

var works = []work{
	{
		"parallel", "256 goroutines, each locking and unlocking its own key", cycleMetrics,
		append(everyLibrary(cycle(256)), entrant{"pipelined SET and DEL", true, setAndDelete}),
	},
	{
		"serial", "One goroutine, lock and unlock", cycleMetrics,
		append(everyLibrary(cycle(1)), entrant{"two PINGs", true, pingTwice}),
	},
	{
		"handoff", "From Unlock to the waiter's Lock returning", []metric{{"median µs", true}},
		append(everyLibrary(handOff), entrant{"one PUBLISH", true, publishOnce}),
	},
	{
		"contention", "16 clients, one key, 1 ms held", contentionMetrics,
		everyLibrary(contend(sleepExactly)),
	},
	{
		"contention-sleep", "16 clients, one key, held for time.Sleep(time.Millisecond)", contentionMetrics,
		everyLibrary(contend(time.Sleep)),
	},
	{
		"held", "100,000 locks held at a 6 s TTL (the other peers do not renew)", heldMetrics,
		[]entrant{
			watchlockLibrary.doing("", hold(100_000, 6*time.Second)),
			rueidislockLibrary.doing("", hold(100_000, 6*time.Second)),
		},
	},
	{
		"held-growth", "The cost of each held lock, as their number grows", heldMetrics,
		[]entrant{
			watchlockLibrary.doing(", 100,000", hold(100_000, 6*time.Second)),
			watchlockLibrary.doing(", 10,000", hold(10_000, 6*time.Second)),
		},
	},
	{
		"queue-growth", "The cost of a hand-off, as the queue grows", []metric{{"median µs", true}},
		[]entrant{
			watchlockLibrary.doing(", 10,000 waiters", drainQueue(10_000)),
			watchlockLibrary.doing(", 1,000 waiters", drainQueue(1_000)),
		},
	},
	{
		"million", "1,000,000 locks held at the default TTL", heldMetrics,
		[]entrant{watchlockLibrary.doing("", hold(1_000_000, defaultTTL))},
	},
}

// A measure runs one work with one library.
type measure func(lib library, addr string) (figures, error)

func (lib library) doing(suffix string, m measure) entrant {
	return entrant{name: lib.name + suffix, run: func(addr string) (figures, error) { return m(lib, addr) }}
}

func everyLibrary(m measure) (entrants []entrant) {
	for _, lib := range []library{watchlockLibrary, redsyncLibrary, redislockLibrary, rueidislockLibrary} {
		entrants = append(entrants, lib.doing("", m))
	}
	return entrants
}

// scaled shrinks a number of locks or waiters for a brief run.
func scaled(n int) int {
	if *brief {
		return n / 100
	}
	return n
}
