package watchlock_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/testredis"
)

const (
	childAddrVariable = "WATCHLOCK_TEST_CHILD_ADDR"
	childKey          = "shared"
	childLog          = "served"
)

// runChild takes the lock, logs its name, and holds on until its input ends.
func runChild(addr string) {
	client := redis.NewClient(&redis.Options{Addr: addr})
	locks := watchlock.New(client, watchlock.WithTTL(shortTTL), watchlock.WithLabel(os.Args[1]))
	err := locks.Mutex(childKey).Do(context.Background(), func(ctx context.Context) error {
		if err := client.RPush(ctx, childLog, os.Args[1]).Err(); err != nil {
			return err
		}
		_, err := io.Copy(io.Discard, os.Stdin)
		return err
	})
	if err != nil {
		log.Fatal(err)
	}
}

// startChild runs a worker process. Closing its input lets it unlock.
func (f *fixture) startChild(name string) (*os.Process, io.Closer) {
	cmd := exec.Command(os.Args[0], name)
	cmd.Env, cmd.Stderr = append(os.Environ(), childAddrVariable+"="+f.servers[0].addr), os.Stderr
	testredis.DieWithParent(cmd)
	input, err := cmd.StdinPipe()
	f.requireNoError(err)
	f.requireNoError(cmd.Start())
	f.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return cmd.Process, input
}

func (f *fixture) requireServed(want ...string) {
	f.Helper()
	f.eventually("the children are served", func() bool { return f.redis.LLen(f.ctx, childLog).Val() >= int64(len(want)) })
	got := f.redis.LRange(f.ctx, childLog, 0, -1).Val()
	f.require(slices.Equal(got, want), "served %q, want %q", got, want)
}

func TestKilledHoldersLockFreesWithinItsTTL(t *testing.T) {
	onRedis(t, func(f *fixture) {
		holder, _ := f.startChild("holder")
		f.requireServed("holder")
		waiting := f.startLock(f.newManager(withoutPolling...).Mutex(childKey))
		time.Sleep(shortTTL * 3 / 2)
		waiting.requireBlocked()
		f.requireNoError(holder.Kill())
		f.require(f.redis.PTTL(f.ctx, childKey).Val() <= shortTTL, "the key outlives its TTL")
		f.requireNoError(waiting.awaitResult())
	})
}

func TestProcessesAreServedInOrderOfArrival(t *testing.T) {
	onRedis(t, func(f *fixture) {
		holder := f.mustLock(f.newManager().Mutex(childKey))
		names := []string{"first", "second", "third"}
		for i, name := range names {
			_, input := f.startChild(name)
			f.requireNoError(input.Close())
			f.awaitWaiters(childKey, i+1)
		}
		time.Sleep(2 * shortTTL)
		f.requireNoError(holder.Unlock(f.ctx))
		f.requireServed(names...)
	})
}

func TestKilledAndFrozenWaitersLapseTogether(t *testing.T) {
	onRedis(t, func(f *fixture) {
		holder := f.mustLock(f.newManager().Mutex(childKey))
		var doomed []*os.Process
		for i := range 4 {
			process, _ := f.startChild(fmt.Sprint("doomed ", i))
			doomed = append(doomed, process)
			f.awaitWaiters(childKey, i+1)
		}
		mu := f.newManager(withoutPolling...).Mutex(childKey)
		waiting := f.startLock(mu)
		f.awaitWaiters(childKey, 5)
		for i, process := range doomed {
			testredis.Signal(t, process, []string{"KILL", "STOP"}[i%2])
		}
		f.requireNoError(holder.Unlock(f.ctx))

		// One TTL on, none of them has the key or a place that could still be granted it.
		time.Sleep(shortTTL * 5 / 4)
		state := f.inspect(childKey)
		for _, h := range append(state.Holders, state.Waiters...) {
			f.require(h.TTL > time.Hour/2, "a dead waiter is still in the way: %+v", h)
		}
		f.requireNoError(waiting.awaitResult())
		f.requireServed()
	})
}
