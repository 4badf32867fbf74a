package batch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// maxMerged keeps one run of a script near a millisecond.
	maxMerged = 128
	// maxOpenGroups bounds the search for a group to join.
	maxOpenGroups = 4
	// connectTimeout leaves time for go-redis's repeated dials to fail, so that
	// the caller learns why.
	connectTimeout = 2 * time.Second
)

// once is a command that go-redis does not resend after a lost reply.
type once struct{ *redis.Cmd }

func (once) NoRetry() bool { return true }

// queue adds a command to pipe, to be sent at most once.
func queue(ctx context.Context, pipe redis.Pipeliner, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(ctx, args...)
	_ = pipe.Process(ctx, once{cmd}) // a pipeline only queues it
	return cmd
}

// A group is the requests that share one run of a script.
type group struct {
	requests []*Request
	cmd      *redis.Cmd
}

// send runs a batch, and then again whatever the server turned back.
func (s *Sender) send(to route, batch []*Request) {
	batch = slices.DeleteFunc(batch, func(r *Request) bool {
		return !r.redirected && !r.claimed.CompareAndSwap(false, true)
	})
	for len(batch) > 0 {
		groups, sent := s.group(batch), time.Now()
		acks, waitErr := s.roundTrip(to, groups)
		batch = nil
		for _, g := range groups {
			if s.amend(g) {
				batch = append(batch, g.requests...)
			} else if !s.follow(g.requests[0], g.cmd.Err()) {
				deliver(g, sent, acks, waitErr)
			}
		}
	}
}

func (s *Sender) group(batch []*Request) []group {
	var groups []group
	merge := s.probe.allowsMerging(batch)
	for _, r := range batch {
		open := groups[max(0, len(groups)-maxOpenGroups):]
		i := slices.IndexFunc(open, func(g group) bool {
			first := g.requests[0]
			return merge && len(g.requests) < maxMerged && first.mergeable() && r.mergeable() &&
				len(first.Keys) == len(r.Keys) && first.equal(r.Call)
		})
		if i < 0 {
			groups = append(groups, group{requests: []*Request{r}})
		} else {
			open[i].requests = append(open[i].requests, r)
		}
	}
	return groups
}

func (r *Request) mergeable() bool { return !r.Alone && !r.unmerged }

// roundTrip always uses a pipeline, because go-redis keeps a pool for those
// that the application's blocking commands do not fill.
func (s *Sender) roundTrip(to route, groups []group) (acks int, waitErr error) {
	var longest, shortest time.Duration = 0, time.Hour
	for _, g := range groups {
		for _, r := range g.requests {
			longest, shortest = max(longest, r.Timeout), min(shortest, r.Timeout)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), max(longest, connectTimeout))
	defer cancel()

	client := to.client
	if client == nil {
		client = s.client
	}
	pipe := Bounded(client, longest).Pipeline()
	for i, g := range groups {
		if g.requests[0].asking {
			pipe.Do(ctx, "asking")
		}
		groups[i].cmd = queue(ctx, pipe, command(g.requests)...)
	}
	var wait *redis.Cmd
	if to.replicas > 0 {
		wait = pipe.Do(ctx, "wait", to.replicas, (shortest / 2).Milliseconds())
	}

	_, err := pipe.Exec(ctx)
	for _, g := range groups {
		if errors.Is(g.cmd.Err(), redis.ErrClosed) && s.dropped(to.client, g.requests[0].Keys[0]) {
			g.cmd.SetErr(errNodeDropped)
		}
		if g.cmd.Val() == nil && g.cmd.Err() == nil { // a hook of the caller's ended the pipeline
			g.cmd.SetErr(errors.Join(ErrNoAnswer, err))
		}
	}
	if wait == nil {
		return 0, nil
	}
	return wait.Int()
}

func command(requests []*Request) []any {
	first := requests[0]
	keys := len(requests) * len(first.Keys)
	args := make([]any, 0, 4+keys+len(first.Args)+len(requests))
	if first.withSource {
		args = append(args, "eval", first.Script.source, keys)
	} else {
		args = append(args, "evalsha", first.Script.digest, keys)
	}
	for _, r := range requests {
		for _, key := range r.Keys {
			args = append(args, key)
		}
	}
	args = append(args, first.Token)
	for _, arg := range first.Args {
		args = append(args, arg)
	}
	if len(requests) > 1 {
		args = append(args, "also")
		for _, r := range requests[1:] {
			args = append(args, r.Token)
		}
	}
	return args
}

// amend reports whether it changed the group's requests in a way that may get
// past the server's refusal. Each change can be made only once.
func (s *Sender) amend(g group) bool {
	err, first := g.cmd.Err(), g.requests[0]
	switch {
	case err == nil:
		return false
	case replied(err, "NOSCRIPT ") && !first.withSource:
		for _, r := range g.requests {
			r.withSource = true
		}
	case replied(err, "TRYAGAIN ") && first.FirstKeyOK && len(first.Keys) > 1:
		for _, r := range g.requests {
			r.Keys, r.partial = r.Keys[:1], true
		}
	case len(g.requests) > 1 && (classify(err) == permanent || Full(err)): // one key must not fail its neighbours
		if replied(err, "CROSSSLOT ") {
			s.probe.passed.Store(false)
		}
		for _, r := range g.requests {
			r.unmerged, r.mayHaveRun = true, r.mayHaveRun || stoppedPartWay(err)
		}
	default:
		return false
	}
	return true
}

func deliver(g group, sent time.Time, acks int, waitErr error) {
	reply, err := g.cmd.Result()
	ran := stoppedPartWay(err)
	if err == nil && waitErr != nil {
		err, ran = waitErr, true
	}
	replies, _ := reply.([]any)
	if err == nil && len(g.requests) > 1 && len(replies) != len(g.requests) {
		err = fmt.Errorf("%d replies to a script call for %d locks", len(replies), len(g.requests))
	}
	for i, r := range g.requests {
		switch {
		case err != nil:
			r.fail(err, ran)
		case len(g.requests) == 1:
			r.Done(Result{Reply: reply, Sent: sent, Acks: acks, Unseen: r.mayHaveRun, Partial: r.partial})
		default:
			own, _ := replies[i].(error)
			r.Done(Result{Reply: replies[i], Sent: sent, Acks: acks, Err: own, Unseen: r.mayHaveRun, Partial: r.partial})
		}
	}
}

func (r *Request) fail(err error, ran bool) {
	lost := unanswered(err)
	if errors.Is(err, context.DeadlineExceeded) {
		// The deadline was ours, and must not pass for that of the caller's context.
		err = fmt.Errorf("%w: %s", ErrNoAnswer, err.Error())
	}
	r.Done(Result{Err: err, Unseen: ran || lost || r.mayHaveRun, Unanswered: lost, Partial: r.partial})
}
