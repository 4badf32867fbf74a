package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"
)

func newStatusCommand(urls *[]string) *cobra.Command {
	cmd := &cobra.Command{
		Use:               "status KEY",
		Short:             "Show who holds a lock, and who waits for it",
		Args:              oneKey,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := cmd.Flags().Bool("json", false, "print a JSON object")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return withDeployment(*urls, func(d *endpoint.Deployment) error {
			state, err := d.Locks.Inspect(cmd.Context(), args[0])
			switch {
			case err != nil:
				return unavailable(d, err)
			case *asJSON:
				return emitJSON(newLockJSON(state))
			}
			return emit(lockTable(state))
		})
	}
	return cmd
}

func newListCommand(urls *[]string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list [PATTERN]",
		Short: "Show the held locks whose keys match a Redis glob",
		Long: `Show the held locks whose keys match a Redis glob, or all of them.

It scans the whole keyspace, and shows only locks in watchlock's own format.`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	asJSON := cmd.Flags().Bool("json", false, "print a JSON array")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return withDeployment(*urls, func(d *endpoint.Deployment) error {
			var states []watchlock.State
			for state, err := range d.Locks.List(cmd.Context(), strings.Join(args, "")) {
				if err != nil {
					return unavailable(d, err)
				}
				states = append(states, state)
			}
			slices.SortFunc(states, func(a, b watchlock.State) int { return strings.Compare(a.Key, b.Key) })
			if *asJSON {
				return emitJSON(mapped(states, newLockJSON))
			}
			return emit(lockTable(states...))
		})
	}
	return cmd
}
