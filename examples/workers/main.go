// Command workers has three workers share one lock, over jobs that outlast its
// TTL, and prints what happens. It uses REDIS_URL if that is set, and otherwise
// an embedded server.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/examples/internal/demoredis"
)

const key = "watchlock:example:workers"

// jobTime is long enough that only renewal keeps the lock to the end.
func jobTime(ttl time.Duration) time.Duration { return ttl * 6 / 5 }

func main() {
	log.SetFlags(0)
	demoredis.Quiet()
	if err := run(os.Stdout, os.Getenv("REDIS_URL"), time.Second); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer, url string, ttl time.Duration) error {
	server, err := demoredis.Open(out, url)
	if err != nil {
		return err
	}
	defer server.Close()
	fmt.Fprintf(out, "The lock's TTL is %v, and each job takes %v.\n\n", ttl, jobTime(ttl))

	story := &timeline{out: out, began: time.Now()}
	workers, ctx := errgroup.WithContext(context.Background())
	for i := 1; i <= 3; i++ {
		workers.Go(func() error { return work(ctx, server.Client, ttl, fmt.Sprint("worker-", i), i == 2, story) })
		time.Sleep(50 * time.Millisecond)
	}
	return workers.Wait()
}

// work stands for a process of its own, and so has its own Manager.
func work(ctx context.Context, client *redis.Client, ttl time.Duration, name string, unlucky bool, story *timeline) error {
	locks := watchlock.New(client, watchlock.WithTTL(ttl), watchlock.WithLabel(name))
	defer locks.Close()

	story.tell(name, "asks for the lock")
	err := locks.Mutex(key).Do(ctx, func(ctx context.Context) error {
		story.tell(name, story.takeOver(name))
		lease, _ := watchlock.FromContext(ctx)
		deadline := lease.Deadline()

		for began := time.Now(); time.Since(began) < jobTime(ttl); {
			select {
			case <-ctx.Done():
				story.tell(name, "is told, and stops: "+context.Cause(ctx).Error())
				return context.Cause(ctx)
			case <-time.After(20 * time.Millisecond): // one step of the job
			}
			if !lease.Deadline().After(deadline) {
				continue
			}
			deadline = lease.Deadline()
			story.tell(name, "works on; the watchdog has renewed its lease")
			if unlucky {
				story.tell("operator", "revokes "+name+"'s hold")
				// An operator has a context of its own. This one ends as the revocation lands.
				if err := locks.Revoke(context.WithoutCancel(ctx), key, lease.Token()); err != nil {
					return err
				}
			}
		}
		story.tell(name, "finishes its job and unlocks")
		return nil
	})
	if unlucky && errors.Is(err, watchlock.ErrLost) {
		return nil
	}
	return err
}

type timeline struct {
	out   io.Writer
	began time.Time

	mu     sync.Mutex
	holder string
}

func (t *timeline) tell(who, what string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	fmt.Fprintf(t.out, "%5.2fs  %s  %s\n", time.Since(t.began).Seconds(), who, what)
}

func (t *timeline) takeOver(name string) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	last := t.holder
	if t.holder = name; last == "" {
		return "holds the lock"
	}
	return "holds the lock, handed over from " + last
}
