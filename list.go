package watchlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock/internal/batch"
)

const scanPage = 256

// List yields the held locks whose keys match pattern, a Redis glob in which ""
// means all. It shows only locks in watchlock's own format, never foreign ones or
// ordinary data, and passes over keys that the user may not read.
//
// It walks every primary with SCAN, so its cost grows with the whole keyspace,
// and it is no snapshot. Keys come once each, in no order. An error ends the list.
func (m *Manager) List(ctx context.Context, pattern string) iter.Seq2[State, error] {
	pattern = cmp.Or(pattern, "*")
	return func(yield func(State, error) bool) {
		l := m.newLock([]string{pattern}, nil)
		if err := l.check(ctx); err != nil {
			yield(State{}, l.wrap(err))
			return
		}
		listed := map[string]bool{}
		for keys, err := range m.scan(ctx, pattern) {
			var states []State
			if err == nil {
				states, err = m.inspectAll(ctx, slices.DeleteFunc(keys, func(key string) bool { return key == "" || listed[key] }))
			}
			if err != nil {
				yield(State{}, l.wrap(fmt.Errorf("listing: %w", err)))
				return
			}
			for _, state := range states {
				if len(state.Holders) == 0 || state.Kind == KindForeign || listed[state.Key] {
					continue
				}
				if listed[state.Key] = true; !yield(state, nil) {
					return
				}
			}
		}
	}
}

// inspectAll inspects keys at once, so that they share round trips.
func (m *Manager) inspectAll(ctx context.Context, keys []string) ([]State, error) {
	states := make([]State, len(keys))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(scanPage)
	for i, key := range keys {
		group.Go(func() (err error) {
			states[i], err = m.newLock([]string{key}, nil).inspect(ctx)
			// SCAN also returns the keys that an ACL puts out of reach.
			if redis.IsPermissionError(err) && strings.Contains(err.Error(), "to access") {
				return nil
			}
			return err
		})
	}
	return states, group.Wait()
}

// scan yields pages of keys. A lock on a quorum is on a majority of its servers,
// so the failure of a minority hides none.
func (m *Manager) scan(ctx context.Context, pattern string) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		var failures []error
		for _, server := range m.servers {
			nodes, err := primaries(ctx, server.Client())
			for i, cursor := 0, uint64(0); err == nil && i < len(nodes); {
				var keys []string
				node := batch.Bounded(nodes[i], m.defaults.requestTimeout())
				if keys, cursor, err = node.Scan(ctx, cursor, pattern, scanPage).Result(); err == nil && !yield(keys, nil) {
					return
				}
				if cursor == 0 {
					i++
				}
			}
			if err != nil {
				failures = append(failures, err)
			}
			if len(m.servers)-len(failures) < majority(len(m.servers)) {
				yield(nil, errors.Join(failures...))
				return
			}
		}
	}
}

func primaries(ctx context.Context, client redis.UniversalClient) ([]redis.UniversalClient, error) {
	cluster, ok := client.(batch.Cluster)
	if !ok {
		return []redis.UniversalClient{client}, nil
	}
	var mu sync.Mutex
	var nodes []redis.UniversalClient
	err := cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		nodes = append(nodes, node)
		return nil
	})
	return nodes, err
}
