// Command watchlock runs commands under Redis locks, and shows, revokes and
// checks those locks. docs/cli.md is its manual.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/redis/go-redis/v9/logging"
	"github.com/spf13/cobra"

	"github.com/watchlock/watchlock/cmd/watchlock/internal/supervise"
)

func main() {
	supervise.Init()
	logging.Disable() // go-redis logs text from URLs and servers unfiltered
	cmd, err := newRootCommand().ExecuteC()
	os.Exit(report(cmd, err))
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "watchlock",
		Short: "Run commands under Redis locks, and see who holds them",
		Long: `Run commands under Redis locks, and see who holds them.

The server comes from --url, or else from REDIS_URL:

  redis://[user:password@]host[:port][/db]
  redis+cluster://host:port[?addr=host:port...]
  redis+sentinel://host:port?master_name=name[&addr=host:port...]
  unix:///path/to/socket

Write rediss for TLS. For a quorum, repeat --url or put spaces between the URLs
in REDIS_URL.`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetOut(redactingWriter{os.Stdout})
	root.SetErr(redactingWriter{os.Stderr})
	root.SetFlagErrorFunc(flagError)
	// REDIS_URL is not the flag's default, which the help would print.
	urls := root.PersistentFlags().StringArray("url", nil, "the Redis server's `URL`; repeat it for a quorum (default $REDIS_URL)")
	root.AddCommand(newRunCommand(urls), newStatusCommand(urls), newListCommand(urls), newRevokeCommand(urls), newDoctorCommand(urls))
	addCompletion(root)
	return root
}

// addCompletion adds cobra's command, which by itself answers an unknown shell
// with its help and status 0, for the caller to save as a script.
func addCompletion(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	if completion, _, err := root.Find([]string{"completion"}); err == nil {
		completion.Args = cobra.ArbitraryArgs
		completion.RunE = func(*cobra.Command, []string) error {
			return errors.New("name a shell: bash, zsh, fish or powershell")
		}
	}
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return cmp.Or(info.Main.Version, "(devel)")
	}
	return "(unknown)"
}

// oneKey accepts a command line that names exactly one lock.
func oneKey(_ *cobra.Command, args []string) error {
	switch {
	case len(args) != 1:
		return fmt.Errorf("give one KEY, not %d", len(args))
	case args[0] == "":
		return errEmptyKey
	}
	return nil
}
