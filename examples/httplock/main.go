package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/examples/internal/demoredis"
)

const (
	redisTimeout  = 2 * time.Second
	clientTimeout = 10 * time.Second // to send a request, or to take its answer
)

var addr = flag.String("addr", "127.0.0.1:8080", "the `host:port` to listen on")

func main() {
	log.SetFlags(0)
	demoredis.Quiet()
	if flag.Parse(); flag.NArg() > 0 {
		log.Fatalf("unexpected argument %q; give an address with -addr", flag.Arg(0))
	}
	listener, err := net.Listen("tcp", *addr)
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if err := run(ctx, os.Stdout, listener, os.Getenv("REDIS_URL"), redisTimeout); err != nil {
		log.Fatal(err)
	}
}

// run serves until ctx ends. A request waits at most timeout for Redis.
func run(ctx context.Context, out io.Writer, listener net.Listener, url string, timeout time.Duration) error {
	defer listener.Close()
	redis, err := demoredis.Open(out, url)
	if err != nil {
		return err
	}
	defer redis.Close()
	// The default label would put this host's name in every token.
	locks := watchlock.New(redis.Client, watchlock.WithLabel("httplock"))
	defer locks.Close()

	fmt.Fprintf(out, "Listening on http://%s\n", listener.Addr())
	return serve(ctx, listener, &http.Server{
		Handler:        (&service{locks: locks, timeout: timeout}).routes(),
		ReadTimeout:    clientTimeout,
		WriteTimeout:   timeout + clientTimeout,
		IdleTimeout:    time.Minute,
		MaxHeaderBytes: maxRequestBytes,
	})
}

// serve lets requests finish when ctx ends: one that was cut off might leave a
// lock whose token nobody has.
func serve(ctx context.Context, listener net.Listener, server *http.Server) error {
	defer server.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	group.Go(func() error {
		<-ctx.Done()
		drain, cancel := context.WithTimeout(context.Background(), server.ReadTimeout+server.WriteTimeout)
		defer cancel()
		if err := server.Shutdown(drain); err != nil {
			return fmt.Errorf("finishing the requests in flight: %w", err)
		}
		return nil
	})
	return group.Wait()
}
