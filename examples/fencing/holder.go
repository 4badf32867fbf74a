//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/examples/internal/demoredis"
)

const (
	holderTTL = 2 * time.Second

	// holderKeyVariable makes this program the holder, and names the key.
	holderKeyVariable = "FENCING_HOLDER_KEY"
	// aboutToWrite is the line at which the parent pauses the holder.
	aboutToWrite = "sees that its lease is good, and is about to write"
)

// hold is all that the child process does. The parent relays what it prints.
func hold(ctx context.Context, url, key string) error {
	server, err := demoredis.Open(io.Discard, url)
	if err != nil {
		return err
	}
	defer server.Close()
	locks := watchlock.New(server.Client, watchlock.WithTTL(holderTTL), watchlock.WithFencing())
	defer locks.Close()

	mu := locks.Mutex(key)
	if err := mu.Lock(ctx); err != nil {
		return err
	}
	writeErr := checkAndWrite(ctx, mu.Lease(), newStore(server.Client, key))
	if err = mu.Unlock(ctx); errors.Is(err, watchlock.ErrLost) {
		fmt.Println("unlocks, and is told that the lock was lost")
		return writeErr
	}
	return errors.Join(writeErr, err)
}

func checkAndWrite(ctx context.Context, lease *watchlock.Lease, report store) error {
	fmt.Printf("is process %d, and holds the lock with fence %d\n", os.Getpid(), lease.Fence())
	if err := context.Cause(lease.Context()); err != nil {
		return err
	}
	fmt.Println(aboutToWrite)

	// A real pause falls here by bad luck. Waiting for the parent makes it certain.
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		return err
	}

	// Under the lease's context the write would often be cancelled in time, but
	// not if it had passed the last check. ctx stands for that case.
	switch err := report.write(ctx, lease.Fence(), "stale report"); {
	case errors.Is(err, errRefused): // what this example is here to show
		fmt.Println(`writes "stale report":`, err)
	case err != nil:
		return err
	default:
		fmt.Println(`writes "stale report": accepted`)
	}
	return nil
}
