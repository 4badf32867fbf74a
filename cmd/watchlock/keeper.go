package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"
	"github.com/watchlock/watchlock/cmd/watchlock/internal/supervise"
)

// keeperVariable tells "watchlock acquire" that it is the one in the background.
const keeperVariable = "WATCHLOCK_KEEPER"

// A keeper is the process that takes and renews the lock of "watchlock acquire".
type keeper struct {
	request
	owner  int // a process ID, or 0
	asJSON bool
}

// keep renews the lock until it is told to end, the owner ends, or the lease does,
// which is also how it learns of "watchlock release". It does not release the lock
// then: the job's steps may still be stopping, and get what is left of the TTL.
func (k *keeper) keep(ctx context.Context, d *endpoint.Deployment) error {
	signal.Ignore(syscall.SIGPIPE) // the caller may have gone, which must be an error and not death
	ctx, cancel := whileExists(ctx, k.owner)
	defer cancel()
	waitCtx, endWait := whileExists(ctx, os.Getppid())
	lease, err := k.acquire(waitCtx, d)
	cutShort := waitCtx.Err() != nil
	switch endWait(); {
	case err != nil && cutShort:
		return exitError{status: exitRefused}
	case err != nil:
		return err
	case k.asJSON:
		result := acquiredJSON{Fence: lease.Fence()}
		result.Token, result.TokenBytes = jsonText(lease.Token())
		err = emitJSON(result)
	default:
		err = emit(lease.Token() + "\n")
	}
	if err != nil {
		_ = lease.Release(ctx) // if this fails, the lock lapses
		return err
	}

	// A CI step is not over while anybody has its output open.
	for _, file := range []*os.File{os.Stdin, os.Stderr, os.Stdout} {
		_ = file.Close()
	}
	select {
	case <-ctx.Done():
	case <-lease.Context().Done():
	}
	return nil
}

// whileExists returns a context that also ends within a second of the process
// pid, unless that is 0.
func whileExists(ctx context.Context, pid int) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		for ctx.Err() == nil && (pid == 0 || supervise.Exists(pid)) {
			select {
			case <-ctx.Done():
			case <-time.After(time.Second):
			}
		}
	}()
	return ctx, cancel
}
