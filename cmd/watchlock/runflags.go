package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/watchlock/watchlock/internal/limits"
)

// A job is what one "watchlock run" was asked to do.
type job struct {
	key     string
	command []string

	nonblock, shared bool
	standby, verbose bool
	limit            int
	conflictStatus   int
	wait             durationFlag // zero for no limit
	ttl, grace       durationFlag
	minHold, maxHold durationFlag
}

func (j *job) declareFlags(flags *pflag.FlagSet) {
	j.ttl.Duration = limits.DefaultTTL
	flags.BoolVarP(&j.nonblock, "nonblock", "n", false, "give up at once if the lock is busy")
	flags.VarP(&j.wait, "wait", "w", "give up if the lock is still busy after this long")
	flags.IntVarP(&j.conflictStatus, "conflict-exit-code", "E", exitRefused, "the exit `status` on giving up")
	flags.BoolVarP(&j.shared, "shared", "s", false, "take a read lock, which other readers may share")
	flags.IntVar(&j.limit, "limit", 0, "let up to `N` commands hold the key at once")
	flags.BoolVar(&j.verbose, "verbose", false, "say who holds the lock during a wait, and how long that took")
	flags.BoolVar(&j.standby, "standby", false, "wait through any outage, and after a loss contend and run again")
	flags.Var(&j.ttl, "ttl", "how long the lock outlives a crash")
	flags.Var(&j.grace, "grace", "the time in which the command is stopped after a loss (default ttl/10)")
	flags.Var(&j.minHold, "min-hold", "keep the lock taken this long, even if the command ends sooner")
	flags.Var(&j.maxHold, "max-hold", "stop the command, as after a loss, once it has held the lock this long")
}

// parse completes the job from a command line whose flags have been read.
func (j *job) parse(cmd *cobra.Command, args []string) error {
	dash := cmd.ArgsLenAtDash()
	if dash == 0 && len(args) > 1 && args[1] == "--" { // run -- -key -- command
		dash, args = 1, slices.Concat(args[:1], args[2:])
	}
	if dash != 1 || len(args) < 2 {
		return errors.New("write KEY -- COMMAND [ARGUMENT...]")
	}
	j.key, j.command = args[0], args[1:]

	given := cmd.Flags().Changed
	if given("wait") && j.wait.Duration == 0 {
		j.nonblock = true
	}
	tooShort := func(d durationFlag) bool { return d.Duration > 0 && d.Duration < limits.MinDuration }
	switch {
	case j.key == "":
		return errEmptyKey
	case j.standby && (j.nonblock || given("wait")):
		return errors.New("--standby never gives up, so it does not go with -n or -w")
	case j.conflictStatus < 0 || j.conflictStatus > 255:
		return errors.New("-E must be from 0 to 255")
	case given("limit") && j.limit < 1:
		return errors.New("--limit must be at least 1")
	case given("limit") && j.shared:
		return errors.New("--shared and --limit are different kinds of lock: choose one")
	case j.ttl.Duration < limits.MinTTL:
		return errShortTTL
	case tooShort(j.minHold) || tooShort(j.maxHold):
		return fmt.Errorf("--min-hold and --max-hold must be 0 or at least %v", limits.MinDuration)
	}
	return settleGrace(&j.grace, given("grace"), j.ttl.Duration)
}
