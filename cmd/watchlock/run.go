package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/watchlock/watchlock"
)

func newRunCommand(urls *[]string) *cobra.Command {
	var j job
	cmd := &cobra.Command{
		Use:   "run [flags] KEY -- COMMAND [ARGUMENT...]",
		Short: "Run a command while holding a lock",
		Long: `Run a command while holding a lock: flock(1) for a fleet.

The lock is renewed until the command ends. If it is lost, the command's process
group gets SIGTERM, and then SIGKILL before the key can expire. The command finds
WATCHLOCK_KEY, WATCHLOCK_TOKEN and WATCHLOCK_FENCE in its environment.
Durations are seconds, as in 2.5, or have units, as in 1m30s.

The exit status is the command's, or:
    1  the lock was busy (see -E)      75  the lock was lost
   64  bad usage                      126  the command cannot be run
   69  Redis failed or refused        127  the command was not found`,
		Example: `  watchlock run db:migrate -- ./migrate up
  watchlock run -n -E 0 --min-hold 1m cron:report -- ./report`,
		Args: j.parse,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var c child
			defer c.passOnInterrupt() // last, since it may end this process
			return withDeployment(*urls, func(d *deployment) error { return j.run(cmd.Context(), d, &c) })
		},
	}
	j.declareFlags(cmd.Flags())
	return cmd
}

func (j *job) run(ctx context.Context, d *deployment, c *child) error {
	if d.isQuorum() && (j.shared || j.limit > 0) {
		return errors.New("--shared and --limit do not work on a quorum")
	}
	path, err := exec.LookPath(j.command[0])
	if err != nil && !errors.Is(err, exec.ErrDot) { // PATH means what it does to a shell
		return cannotRun(err)
	}

	signals := make(chan os.Signal, 16)
	for _, sig := range forwardedSignals {
		if !signal.Ignored(sig) { // as under nohup, which the child must inherit
			signal.Notify(signals, sig)
		}
	}
	lease, sig, err := j.acquireUnlessSignalled(ctx, d, signals)
	if sig != nil {
		return exitError{status: c.cancel(sig)}
	}
	if err != nil {
		return err
	}

	status, err := c.run(&exec.Cmd{
		Path: path, Args: j.command, Env: environment(lease),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
	}, lease, j.grace.Duration, signals)
	switch released := lease.Release(ctx); {
	case err != nil:
		return cannotRun(err)
	case errors.Is(released, watchlock.ErrLost):
		c.stop(lease, j.grace.Duration) // what it left running, if the loss is news
		return exitError{exitLost, released}
	case released != nil:
		return exitError{status, fmt.Errorf("%w; the lock frees within its TTL", released)}
	}
	return exitError{status: status}
}

func cannotRun(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{exitNotFound, err}
	}
	return exitError{exitCannotRun, err}
}

func environment(lease *watchlock.Lease) []string {
	const fence = "WATCHLOCK_FENCE="
	// On a quorum there is no fence, and that of an outer run must not pass for one.
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, fence) })
	if lease.Fence() != 0 {
		env = append(env, fence+strconv.FormatInt(lease.Fence(), 10))
	}
	return append(env, "WATCHLOCK_KEY="+lease.Key(), "WATCHLOCK_TOKEN="+lease.Token())
}
