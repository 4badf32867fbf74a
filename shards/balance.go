package shards

import (
	"context"
	"iter"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/backoff"
)

const (
	// A worker that lacks shards searches again after a quarter of the time since
	// the members changed. The longest pause grows with the list, so a search that
	// stays in vain, as when a fn will not stop, costs about 1000 requests a second at most.
	minSearchPause     = 25 * time.Millisecond
	maxSearchPause     = 500 * time.Millisecond
	searchPausePerName = time.Millisecond

	// adoptAfter gives the workers that are below their quotas the first pick.
	adoptAfter = 500 * time.Millisecond

	// Workers often start or stop together, so one acts on a view only once it has
	// stood for calmFor, or the changes have gone on for maxCalmWait.
	calmFor     = 100 * time.Millisecond
	maxCalmWait = time.Second

	// A batch of inspections doubles while Redis answers promptly, and halves while
	// it does not. So many workers that search at once cannot crowd out the renewals.
	minBatch, maxBatch = 8, 128
	promptAnswer       = 25 * time.Millisecond
)

// balance brings the claims in line with the view, again and again until ctx ends.
func (w *worker) balance(ctx context.Context) {
	var seen *view
	var changed time.Time
	for ctx.Err() == nil {
		if w.view.Load() != seen {
			seen, changed, w.batch = w.calmView(ctx), time.Now(), minBatch
		}
		v := seen
		w.forgetEnded()
		var again <-chan time.Time
		if v != nil {
			w.leaveQueues(ctx, v)
			w.shed(v)
			w.search(ctx, v)
			if !v.listsAgree() && time.Since(changed) >= adoptAfter {
				w.adopt(ctx, v)
			}
			if !v.listsAgree() || w.shortfall(v) != 0 || len(w.claimed((*claim).waiting)) > 0 {
				longest := max(maxSearchPause, time.Duration(len(w.names))*searchPausePerName)
				again = time.After(min(time.Since(changed)/4, longest))
			}
		}
		backoff.Sleep(ctx, minSearchPause) // also gathers a burst of changes into one round
		select {
		case <-w.wake:
		case <-again:
		case <-ctx.Done():
		}
	}
}

func (w *worker) calmView(ctx context.Context) *view {
	for began := time.Now(); ; {
		v := w.view.Load()
		backoff.Sleep(ctx, calmFor)
		if latest := w.view.Load(); latest == v || time.Since(began) >= maxCalmWait {
			return latest
		}
	}
}

func (w *worker) forgetEnded() {
	for _, name := range w.claimed(func(c *claim) bool { return c.done.Load() }) {
		if w.claims[name].lost.Load() {
			w.lost = append(w.lost, name)
		}
		delete(w.claims, name)
	}
}

// claimed returns the sorted names whose claims match.
func (w *worker) claimed(matches func(*claim) bool) (names []string) {
	for name, c := range w.claims {
		if matches(c) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// shortfall is negative for a worker above its quota.
func (w *worker) shortfall(v *view) int {
	n := v.quota(len(w.names))
	for _, c := range w.claims {
		if c.counts() {
			n--
		}
	}
	return n
}

// leaveQueues stops waiting for the shards that another member has got, or will get first.
func (w *worker) leaveQueues(ctx context.Context, v *view) {
	for names := range w.batches(w.claimed((*claim).waiting)) {
		for name, state := range w.inspect(ctx, v, names) {
			if first := v.firstInLine(state); first != "" && first != w.label {
				w.claims[name].giveUp()
			}
		}
	}
}

// shed gives up what is above the quota, beginning with the shards that are not yet
// running. While the lists differ it keeps them all, as nobody else may list them.
func (w *worker) shed(v *view) {
	if !v.listsAgree() || w.shortfall(v) >= 0 || w.view.Load() != v {
		return
	}
	excess := -w.shortfall(v)
	for _, name := range slices.Concat(w.claimed((*claim).waiting), w.claimed((*claim).counts)) {
		if c := w.claims[name]; excess > 0 && c.counts() {
			c.giveUp()
			excess--
		}
	}
}

// search claims shards until the quota is met, or it has looked at each once. It
// begins with those that were lost, which are the likeliest to be free.
func (w *worker) search(ctx context.Context, v *view) {
	for names := range w.batches(w.lost) {
		w.claimUnowned(ctx, v, names, w.shortfall(v))
	}
	w.lost = nil
	for left := len(w.order); left > 0 && w.shortfall(v) > 0 && w.view.Load() == v; {
		names := w.order[w.next:min(w.next+w.batch, len(w.order))]
		w.claimUnowned(ctx, v, names, w.shortfall(v))
		w.next, left = (w.next+len(names))%len(w.order), left-len(names)
	}
}

// adopt claims shards beyond the quota. While the lists differ the quotas need not
// cover every name, so the workers that have one list divide it among them, and each
// sees to it that the names in its part have an owner.
func (w *worker) adopt(ctx context.Context, v *view) {
	part := w.names[len(w.names)*v.peerRank/v.peers : len(w.names)*(v.peerRank+1)/v.peers]
	for names := range w.batches(part) {
		w.claimUnowned(ctx, v, names, len(names))
	}
}

// claimUnowned claims up to limit of the named shards that no other member holds or
// waits for. Those of a worker that crashed are among them before they have expired.
func (w *worker) claimUnowned(ctx context.Context, v *view, names []string, limit int) {
	if limit <= 0 {
		return
	}
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return w.claims[name] != nil })
	states := w.inspect(ctx, v, names)
	for _, name := range names {
		state, ok := states[name]
		if first := v.firstInLine(state); ok && limit > 0 && (first == "" || first == w.label) {
			w.startClaim(ctx, name, state)
			limit--
		}
	}
}

// batches cuts up names by the size of a batch, which changes along the way.
func (w *worker) batches(names []string) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		for rest := names; len(rest) > 0; {
			batch := rest[:min(w.batch, len(rest))]
			if rest = rest[len(batch):]; !yield(batch) {
				return
			}
		}
	}
}

// inspect returns the states that it could read, or none if v is out of date.
func (w *worker) inspect(ctx context.Context, v *view, names []string) map[string]watchlock.State {
	if len(names) == 0 || w.view.Load() != v {
		return nil
	}
	read, began := make([]watchlock.State, len(names)), time.Now()
	var requests errgroup.Group
	for i, name := range names {
		requests.Go(func() (err error) {
			read[i], err = w.locks.Inspect(ctx, shardKey(w.group, name))
			return err
		})
	}
	if err := withoutEndOf(ctx, requests.Wait()); err != nil {
		w.report(ctx, "shards: cannot inspect a shard", err)
	}
	if time.Since(began) < promptAnswer {
		w.batch = min(2*w.batch, maxBatch)
	} else {
		w.batch = max(w.batch/2, minBatch)
	}
	if w.view.Load() != v {
		return nil
	}
	states := map[string]watchlock.State{}
	for i, name := range names {
		if read[i].Kind != "" {
			states[name] = read[i]
		}
	}
	return states
}
