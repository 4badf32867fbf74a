// Command shards spreads twelve shards over two workers, has a third join and the
// first crash, and prints who runs what. It uses REDIS_URL if that is set, and
// otherwise an embedded server.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/examples/internal/demoredis"
	"github.com/watchlock/watchlock/shards"
)

const group = "watchlock-example:shards"

var names = strings.Fields("a b c d e f g h i j k l")

func main() {
	log.SetFlags(0)
	demoredis.Quiet()
	if err := run(os.Stdout, os.Getenv("REDIS_URL"), 2*time.Second); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer, url string, ttl time.Duration) error {
	server, err := demoredis.Open(out, url)
	if err != nil {
		return err
	}
	defer server.Close()
	if err := server.Client.Ping(context.Background()).Err(); err != nil {
		return err // shards.Run would wait for Redis to come back
	}
	options, err := redis.ParseURL(server.URL)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "The TTL is %v. Each row shows which worker runs each shard.\n\n", ttl)
	fmt.Fprintf(out, "        %s\n", strings.Join(names, " "))

	b := &board{out: out, began: time.Now(), owners: slices.Repeat([]string{nobody}, len(names))}
	first := start("1", *options, ttl, b)
	defer first.stop()
	defer start("2", *options, ttl, b).stop()
	if err := b.awaitEven("workers 1 and 2 have started", "1", "2"); err != nil {
		return err
	}

	defer start("3", *options, ttl, b).stop()
	if err := b.awaitEven("worker 3 has joined, and only its share has moved", "1", "2", "3"); err != nil {
		return err
	}

	first.crash()
	b.show("worker 1 has crashed, and its locks have yet to expire")
	return b.awaitEven("workers 2 and 3 have taken over", "2", "3")
}

// A worker stands for a process, and so has its own client and Manager.
type worker struct {
	client *redis.Client
	cancel context.CancelFunc
	done   chan struct{}
}

func start(id string, options redis.Options, ttl time.Duration, b *board) *worker {
	ctx, cancel := context.WithCancel(context.Background())
	w := &worker{client: redis.NewClient(&options), cancel: cancel, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		locks := watchlock.New(w.client, watchlock.WithTTL(ttl))
		defer locks.Close()

		err := shards.Run(ctx, locks, group, names, func(ctx context.Context, name string) error {
			b.set(name, id)
			defer b.set(name, nobody)
			<-ctx.Done() // real work goes here, until ctx ends
			return nil
		}, shards.WithLogger(slog.New(slog.DiscardHandler))) // a worker that had really crashed would log nothing
		if ctx.Err() == nil {
			log.Print(err)
		}
	}()
	return w
}

func (w *worker) stop() {
	w.cancel()
	<-w.done
	_ = w.client.Close() // a crash has closed it already
}

// crash stops the worker without a word to Redis.
func (w *worker) crash() {
	_ = w.client.Close()
	w.stop()
}

const nobody = "-"

// A board shows the owner of each shard.
type board struct {
	out   io.Writer
	began time.Time

	mu     sync.Mutex
	owners []string // in the order of names
}

func (b *board) set(name, owner string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.owners[slices.Index(names, name)] = owner
}

func (b *board) row() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Join(b.owners, " ")
}

func (b *board) show(what string) {
	fmt.Fprintf(b.out, "%5.2fs  %s  %s\n", time.Since(b.began).Seconds(), b.row(), what)
}

// awaitEven shows the board once the workers have equal shares.
func (b *board) awaitEven(what string, ids ...string) error {
	uneven := func(id string) bool { return strings.Count(b.row(), id) != len(names)/len(ids) }
	for began := time.Now(); slices.ContainsFunc(ids, uneven); time.Sleep(10 * time.Millisecond) {
		if time.Since(began) > 30*time.Second {
			return errors.New("the shards did not settle: " + b.row())
		}
	}
	b.show(what)
	return nil
}
