package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"
)

func newRevokeCommand(urls *[]string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "revoke KEY",
		Short: "Evict the holder of a lock",
		Long: `Evict the holder of a lock, without ever making two.

The holder's next renewal fails, and the key frees when it unlocks or its TTL
runs out. A key with several holders, or not in watchlock's format, needs --token.`,
		Args:              oneKey,
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	token := cmd.Flags().String("token", "", "evict only the holder with this `TOKEN`, as status shows it")
	now := cmd.Flags().Bool("now", false, "free the key at once; only for a holder known to be dead")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		// An unset shell variable must not widen the order to whoever holds the key.
		if cmd.Flags().Changed("token") && *token == "" {
			return errors.New("--token is empty")
		}
		return withDeployment(*urls, func(d *endpoint.Deployment) error { return revoke(cmd.Context(), d, args[0], *token, *now) })
	}
	return cmd
}

func revoke(ctx context.Context, d *endpoint.Deployment, key, token string, now bool) (err error) {
	if token == "" {
		if token, err = soleHolder(ctx, d, key); err != nil {
			return err
		}
	}
	evict, outcome := d.Locks.Revoke, "revoked %s from %s; the hold ends when it unlocks or its TTL runs out\n"
	if now {
		evict, outcome = d.Locks.Release, "released %s from %s\n"
	}
	switch err := evict(ctx, key, token); {
	case errors.Is(err, watchlock.ErrNotHeld):
		return refusal("%s is not held by %s", quote(key), quote(token))
	case err != nil:
		return unavailable(d, err)
	}
	return emit(fmt.Sprintf(outcome, quote(key), quote(token)))
}

func soleHolder(ctx context.Context, d *endpoint.Deployment, key string) (token string, err error) {
	state, err := d.Locks.Inspect(ctx, key)
	switch {
	case err != nil:
		return "", unavailable(d, err)
	case state.Kind == watchlock.KindForeign:
		return "", refusal("%s is not in watchlock's format and may be ordinary data; if it is a lock, name its value with --token", quote(key))
	case len(state.Holders) == 0:
		return "", refusal("%s is not held", quote(key))
	case len(state.Holders) > 1:
		return "", refusal("%s has %d holders (%s); name one with --token, from 'watchlock status'", quote(key), len(state.Holders), describeHolders(state))
	}
	return state.Holders[0].Token, nil
}
