package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"
	"github.com/watchlock/watchlock/cmd/watchlock/internal/supervise"
)

func newRunCommand(urls *[]string) *cobra.Command {
	var j job
	cmd := &cobra.Command{
		Use:   "run [flags] KEY -- COMMAND [ARGUMENT...]",
		Short: "Run a command while holding a lock",
		Long: `Run a command while holding a lock: flock(1) for a fleet.

The lock is renewed until the command and its foreground processes have ended. If
it is lost, they get SIGTERM, and then SIGKILL before the key can expire. They find
WATCHLOCK_KEY, WATCHLOCK_TOKEN and WATCHLOCK_FENCE in their environment.
Durations are seconds, as in 2.5, or have units, as in 1m30s.

The exit status is the command's, or:
    1  the lock was busy (see -E)      75  the lock was lost
   64  bad usage                      126  the command cannot be run
   69  Redis failed or refused        127  the command was not found`,
		Example: `  watchlock run db:migrate -- ./migrate up
  watchlock run -n -E 0 --min-hold 1m cron:report -- ./report`,
		Args: j.parse,
		RunE: func(cmd *cobra.Command, _ []string) error {
			supervisor := supervise.New(say)
			defer supervisor.Close() // last, since it may end this process
			return withDeployment(*urls, func(d *endpoint.Deployment) error { return j.run(cmd.Context(), d, supervisor) })
		},
	}
	j.declareFlags(cmd.Flags())
	return cmd
}

func (j *job) run(ctx context.Context, d *endpoint.Deployment, supervisor *supervise.Supervisor) error {
	if d.IsQuorum() && (j.shared || j.limit > 0) {
		return errors.New("--shared and --limit do not work on a quorum")
	}
	path, err := exec.LookPath(j.command[0])
	if err != nil && !errors.Is(err, exec.ErrDot) { // PATH means what it does to a shell
		return cannotRun(err)
	}

	lease, sig, err := j.acquireUnlessSignalled(ctx, d, supervisor.Signals())
	if sig != nil {
		return exitError{status: supervisor.Cancel(sig)}
	}
	if err != nil {
		return err
	}

	var released error
	command := supervise.Command{Path: path, Args: j.command, Env: environment(lease), Grace: j.grace.Duration}
	result, err := supervisor.Run(command, lease, func() (lost bool) {
		released = lease.Release(ctx)
		return errors.Is(released, watchlock.ErrLost)
	})
	switch {
	case err != nil:
		return cannotRun(err)
	case errors.Is(released, watchlock.ErrLost):
		return exitError{exitLost, released}
	case result.Overdue:
		return exitError{exitLost, fmt.Errorf("%w: no renewal came in time to let the command go on", watchlock.ErrLost)}
	case released != nil:
		return exitError{result.Status, fmt.Errorf("%w; the lock frees within its TTL", released)}
	}
	return exitError{status: result.Status}
}

func cannotRun(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{exitNotFound, err}
	}
	return exitError{exitCannotRun, err}
}

func environment(lease *watchlock.Lease) []string {
	// An outer run's values must go, even its fence where a quorum gives none.
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return name == "WATCHLOCK_KEY" || name == "WATCHLOCK_TOKEN" || name == "WATCHLOCK_FENCE"
	})
	if lease.Fence() != 0 {
		env = append(env, "WATCHLOCK_FENCE="+strconv.FormatInt(lease.Fence(), 10))
	}
	return append(env, "WATCHLOCK_KEY="+lease.Key(), "WATCHLOCK_TOKEN="+lease.Token())
}
