package batch

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func names(key string) func(received) bool {
	return func(c received) bool { return c.runsScript() && slices.Contains(c.keys(), key) }
}

// jam fills every batch of call's lane with a request for key, which gets no reply.
func (f *fake) jam(call *Call, key string) {
	f.when(names(key), silence)
	for range maxBatches {
		f.sender.Send(&Request{Call: call, Keys: []string{key}, Done: func(Result) {}})
		time.Sleep(3 * stallAfter)
	}
}

func TestALoneRequestLeavesAtOnce(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect()
		f.do(plain, "connect")
		f.succeedsWithin(latency, plain)
	})
}

func TestConcurrentRequestsShareRoundTrips(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect()
		began := time.Now()
		f.together(&Call{Script: script, Timeout: timeout, Alone: true}, numbered("key", 100)...) // alone, so that no probe connects
		f.check(time.Since(began) <= 3*latency && f.connections() <= eagerBatches, "took %v and %d connections", time.Since(began), f.connections())
	})
}

func TestABatchGathersAnEvenShareOfTheCallersThatItExpects(t *testing.T) {
	for name, c := range map[string]struct{ inFlight, answered, enough int }{
		"a connection for each caller": {0, distantBatches, 1},
		"four callers for each":        {0, 4 * distantBatches, 4},
		"most of them in flight":       {3 * distantBatches, distantBatches, 4},
		"one more than divides evenly": {0, distantBatches + 1, 2},
		"fewer answered than a share":  {4 * distantBatches, 2, 2},
	} {
		for pending := range c.enough + 1 {
			l := &lane{inFlight: c.inFlight, answered: c.answered, pending: make([]*Request, pending)}
			if got := l.gathered(); got != (pending == c.enough) {
				t.Errorf("%s: with %d pending, gathered is %v", name, pending, got)
			}
		}
	}
	if burst := (&lane{pending: make([]*Request, 100)}); burst.gathered() {
		t.Error("a burst of unknown size was cut short")
	}
}

func TestAStuckBatchHoldsUpOnlyItself(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect()
		f.when(names("stuck"), silence)
		var stuck []pending
		for range eagerBatches {
			stuck = append(stuck, f.start(plain, "stuck"))
			synctest.Wait()
		}
		f.succeedsWithin(stallAfter+2*latency, plain)
		for _, p := range stuck {
			result := <-p.results
			f.check(result.Unseen && result.Unanswered, "got %+v", result)
		}
		f.check(len(f.seen(names("stuck"))) == eagerBatches, "an unanswered request was resent")
	})
}

func TestAnUrgentRequestPassesAJammedLane(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect()
		f.jam(plain, "stuck")
		f.succeedsWithin(2*latency, renewal)
	})
}

func TestOnlyAQueuedRequestCanBeWithdrawn(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect()
		f.jam(plain, "stuck")
		withdrawn, kept := f.start(plain, "withdrawn"), f.start(plain, "kept")
		time.Sleep(timeout / 2)
		f.check(withdrawn.Queued() && withdrawn.Withdraw(), "a queued request could not be withdrawn")
		f.check((<-kept.results).Err == nil && !kept.Withdraw(), "a sent request failed, or was withdrawn")
		f.check(len(f.seen(names("withdrawn"))) == 0, "a withdrawn request was sent")
	})
}
