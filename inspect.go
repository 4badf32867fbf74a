package watchlock

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/watchlock/watchlock/internal/batch"
)

// Inspect describes the lock at key, whoever made it. On a quorum it gives what
// a majority agree on or, if none do, a holder that some server has.
func (m *Manager) Inspect(ctx context.Context, key string) (State, error) {
	l := m.newLock([]string{key}, nil)
	if err := l.check(ctx); err != nil {
		return State{}, l.wrap(err)
	}
	state, err := l.inspect(ctx)
	return state, l.wrap(err)
}

func (l *lock) inspect(ctx context.Context) (State, error) {
	servers := l.manager.servers
	results := make(chan batch.Result, len(servers))
	for _, server := range servers {
		request := &batch.Request{
			Call: l.inspectCall(), Keys: l.keys[0].withQueue(),
			Done: func(result batch.Result) { results <- result },
		}
		server.Send(request)
		defer request.Withdraw()
	}

	var seen []State
	failure, timeout := batch.ErrNoAnswer, time.After(l.patience())
collect:
	for range servers {
		select {
		case result := <-results:
			if result.Err != nil {
				failure = result.Err
				continue
			}
			state := readState(l.name, result.Reply)
			if seen = append(seen, state); agreeing(seen, state) >= majority(len(servers)) {
				return state, nil
			}
		case <-timeout:
			break collect
		case <-ctx.Done():
			return State{}, contextError(ctx)
		}
	}
	if len(seen) < majority(len(servers)) {
		return State{}, fmt.Errorf("inspecting: %w", failure)
	}
	// They disagree, so some are not free.
	taken := slices.DeleteFunc(seen, func(s State) bool { return s.Kind == KindFree })
	return slices.MaxFunc(taken, func(a, b State) int { return agreeing(taken, a) - agreeing(taken, b) }), nil
}

// agreeing counts the states that show the same holders as state.
func agreeing(states []State, state State) (n int) {
	for _, other := range states {
		if other.Kind == state.Kind && slices.EqualFunc(other.Holders, state.Holders,
			func(a, b Holder) bool { return a.Token == b.Token }) {
			n++
		}
	}
	return n
}
