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
	locks := watchlock.New(client, watchlock.WithTTL(ttl), watchlock.WithLabel(os.Args[1]))
	err := locks.Mutex(childKey).Do(background, func(ctx context.Context) error {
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
func (s *site) startChild(name string) (*os.Process, io.Closer) {
	cmd := exec.Command(os.Args[0], name)
	cmd.Env, cmd.Stderr = append(os.Environ(), childAddrVariable+"="+s.addr), os.Stderr
	testredis.DieWithParent(cmd)
	input, err := cmd.StdinPipe()
	s.ok(err)
	s.ok(cmd.Start())
	s.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return cmd.Process, input
}

func (s *site) served(want ...string) {
	s.Helper()
	s.eventually("the children are served", func() bool { return s.redis.LLen(s.ctx, childLog).Val() >= int64(len(want)) })
	got := s.redis.LRange(s.ctx, childLog, 0, -1).Val()
	s.assert(slices.Equal(got, want), "served %q, want %q", got, want)
}

func TestKilledHoldersLockFreesWithinItsTTL(t *testing.T) {
	onEachServer(t, func(s *site) {
		holder, _ := s.startChild("holder")
		s.served("holder")
		waiting := s.startLock(s.manager(patient...).Mutex(childKey))
		time.Sleep(ttl * 3 / 2)
		waiting.blocked()
		s.ok(holder.Kill())
		s.assert(s.redis.PTTL(s.ctx, childKey).Val() <= ttl, "the key outlives its TTL")
		s.ok(waiting.result())
	})
}

func TestProcessesAreServedInOrderOfArrival(t *testing.T) {
	s := onRedis(t)
	holder := s.locked(s.manager().Mutex(childKey))
	names := []string{"first", "second", "third"}
	for i, name := range names {
		_, input := s.startChild(name)
		s.ok(input.Close())
		s.queued(childKey, i+1)
	}
	time.Sleep(2 * ttl)
	s.ok(holder.Unlock(s.ctx))
	s.served(names...)
}

func TestKilledAndFrozenWaitersLapseTogether(t *testing.T) {
	s := onRedis(t)
	holder := s.locked(s.manager().Mutex(childKey))
	var doomed []*os.Process
	for i := range 4 {
		process, _ := s.startChild(fmt.Sprint("doomed ", i))
		doomed = append(doomed, process)
		s.queued(childKey, i+1)
	}
	mu := s.manager(patient...).Mutex(childKey)
	waiting := s.startLock(mu)
	s.queued(childKey, 5)
	for i, process := range doomed {
		testredis.Signal(t, process, []string{"KILL", "STOP"}[i%2])
	}
	s.ok(holder.Unlock(s.ctx))

	// One TTL on, none of them has the key or a place that could still be granted it.
	time.Sleep(ttl * 5 / 4)
	state := s.inspect(childKey)
	for _, h := range append(state.Holders, state.Waiters...) {
		s.assert(h.TTL > never/2, "a dead waiter is still in the way: %+v", h)
	}
	s.ok(waiting.result())
	s.served()
}
