package deploytest

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/testredis"
)

func TestConcurrentLocksExcludeBehindAShardingProxy(t *testing.T) {
	t.Parallel()
	proxy := testredis.StartTwemproxy(t, testredis.Patience)
	locks, rival := manage(t, proxy.NewClient()), manage(t, proxy.NewClient())
	const keys = 200
	for round := range 3 { // the later rounds come after the probe
		var group errgroup.Group
		for i := range keys {
			group.Go(func() error { return locks.Mutex(fmt.Sprint(round, ":", i)).TryLock(t.Context()) })
		}
		must(t, group.Wait())
		shared := 0
		for i := range keys {
			if err := rival.Mutex(fmt.Sprint(round, ":", i)).TryLock(t.Context()); !errors.Is(err, watchlock.ErrLocked) {
				must(t, err)
				shared++
			}
		}
		if shared > 0 {
			t.Fatalf("%d of %d keys have two holders", shared, keys)
		}
	}
}

func TestEveryKindWorksBehindAShardingProxy(t *testing.T) {
	t.Parallel()
	proxy := testredis.StartTwemproxy(t, testredis.Patience)
	locks := manage(t, proxy.NewClient(), watchlock.WithTTL(shortTTL), watchlock.WithFencing(), watchlock.WithPollInterval(50*time.Millisecond))
	var leases []*watchlock.Lease
	var waiters []*waiter
	for name, acquire := range kinds {
		for i := range 4 {
			leases = append(leases, hold(t, acquire, locks, fmt.Sprint(name, i)))
			waiters = append(waiters, enqueue(t, mutex, locks, fmt.Sprint(name, i)))
		}
	}
	awaitRenewal(t, shortTTL, leases...)
	for i, lease := range leases {
		release(t, lease)
		next := waiters[i].granted(t)
		if next.Fence() <= lease.Fence() {
			t.Errorf("the fence of %s went from %d to %d", lease.Key(), lease.Fence(), next.Fence())
		}
		release(t, next)
	}
}

func TestAnAcquireThatAProxyTimesOutIsRolledBack(t *testing.T) {
	t.Parallel()
	proxy := testredis.StartTwemproxy(t, 100*time.Millisecond)
	client := proxy.NewClient()
	locks := manage(t, client)
	for _, shard := range proxy.Shards {
		loadScripts(t, shard)
		shard.Freeze(t)
	}
	wantErrorText(t, locks.Mutex("job").TryLock(t.Context()), "timed out")
	for _, shard := range proxy.Shards {
		shard.Thaw(t)
	}
	testredis.Eventually(t, "the acquire has run, and been undone", func() bool {
		return calls(t, proxy.Shards[0], "set")+calls(t, proxy.Shards[1], "set") > 0 &&
			!exists(t, proxy.Shards[0], "job") && !exists(t, proxy.Shards[1], "job")
	})
}
