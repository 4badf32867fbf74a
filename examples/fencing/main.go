//go:build unix

// Command fencing shows a store refusing the write of a holder that was paused.
//
// A child process takes a lock, sees that its lease is good, and is stopped with
// SIGSTOP just before it writes. Its lock expires, and a rival takes it and
// writes. When the child goes on it makes its write, as no check of its own can
// prevent. The store refuses that write, because it has seen a higher fence.
//
// It uses REDIS_URL if that is set, and otherwise an embedded server.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/examples/internal/demoredis"
)

const timeLimit = 30 * time.Second

func main() {
	log.SetFlags(0)
	demoredis.Quiet()
	if err := playRole(); err != nil {
		log.Fatal(err)
	}
}

func playRole() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, timeLimit)
	defer cancel()
	if key := os.Getenv(holderKeyVariable); key != "" {
		return hold(ctx, os.Getenv("REDIS_URL"), key)
	}
	return run(ctx, os.Stdout, os.Getenv("REDIS_URL"))
}

func run(ctx context.Context, out io.Writer, url string) error {
	server, err := demoredis.Open(out, url)
	if err != nil {
		return err
	}
	defer server.Close()
	fmt.Fprintf(out, "The holder's TTL is %v.\n\n", holderTTL)

	story := timeline{out: out, began: time.Now()}
	key := "watchlock:example:fencing:" + rand.Text() // so that runs do not meet
	holder, err := startChild(ctx, server.URL, key, story)
	if err != nil {
		return err
	}
	defer holder.kill()
	if err := holder.pauseBeforeWrite(); err != nil {
		return err
	}
	return overtake(ctx, server.Client, key, holder, story)
}

// overtake plays the rival, which gets the lock while holder is paused.
func overtake(ctx context.Context, client *redis.Client, key string, holder *child, story timeline) error {
	locks := watchlock.New(client, watchlock.WithFencing())
	defer locks.Close()
	report := newStore(client, key)

	story.tell("rival", "asks for the lock")
	return locks.Mutex(key).Do(ctx, func(ctx context.Context) error {
		lease, _ := watchlock.FromContext(ctx)
		story.tell("rival", fmt.Sprint("holds the lock, as the holder's has expired, with fence ", lease.Fence()))
		if err := report.write(ctx, lease.Fence(), "fresh report"); err != nil {
			return err
		}
		story.tell("rival", `writes "fresh report": accepted`)

		if err := holder.resumeToEnd(); err != nil {
			return errors.Join(err, context.Cause(ctx))
		}
		value, err := report.read(ctx)
		if err != nil {
			return err
		}
		story.tell("store", fmt.Sprintf("holds %q", value))
		return nil
	})
}

type timeline struct {
	out   io.Writer
	began time.Time
}

func (t timeline) tell(who, what string) {
	fmt.Fprintf(t.out, "%5.2fs  %-6s  %s\n", time.Since(t.began).Seconds(), who, what)
}
