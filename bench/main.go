// Bench measures watchlock beside its Go peers, on a redis-server that it starts.
//
//	go run .                 every work, in five interleaved rounds
//	go run . -only parallel  the works whose names match
//	go run . -brief          a small run that shows only that everything works
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"time"

	"github.com/watchlock/watchlock/internal/testredis"
)

var (
	rounds   = flag.Int("rounds", 5, "how often each library runs each work")
	duration = flag.Duration("duration", 3*time.Second, "how long a timed work runs")
	only     = flag.String("only", "", "run only the works whose names match this regular expression")
	brief    = flag.Bool("brief", false, "one short round, with a hundredth of the locks and waiters")
	profile  = flag.String("cpuprofile", "", "write the CPU profile of watchlock's last trial to this file")
)

func main() {
	flag.Parse()
	if *brief {
		*rounds, *duration = 1, 300*time.Millisecond
	}
	run := runAll
	if os.Getenv(trialVariable) != "" {
		run = runOwnTrial
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func runAll() error {
	selected, err := regexp.Compile(*only)
	if err != nil {
		return fmt.Errorf("-only: %w", err)
	}
	if *rounds < 1 || *duration <= 0 {
		return errors.New("-rounds and -duration must be positive")
	}
	dir, err := os.MkdirTemp("", "watchlock-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	server, err := testredis.Launch(dir)
	if err != nil {
		return fmt.Errorf("starting redis-server: %w", err)
	}
	defer server.Close()

	version := server.Admin.InfoMap(context.Background(), "server").Item("Server", "redis_version")
	fmt.Printf("Redis %s on loopback, %s, %d cores; medians of %d rounds\n", version, runtime.Version(), runtime.NumCPU(), *rounds)
	ran := false
	for _, w := range works {
		if !selected.MatchString(w.name) {
			continue
		}
		results, err := runRounds(server, w)
		if err != nil {
			return err
		}
		if err := report(os.Stdout, w, results); err != nil {
			return err
		}
		ran = true
	}
	if !ran {
		return fmt.Errorf("-only %q matches no work", *only)
	}
	return nil
}

// runRounds returns each entrant's figures from every round. Each round begins
// with another entrant, so that a drift in the machine's speed favours none.
func runRounds(server *testredis.Server, w work) ([][]figures, error) {
	results := make([][]figures, len(w.entrants))
	for round := range *rounds {
		for turn := range w.entrants {
			i := (round + turn) % len(w.entrants)
			if err := server.Admin.FlushAll(context.Background()).Err(); err != nil {
				return nil, err
			}
			result, err := startTrial(trial{Addr: server.Addr, Work: w.name, Entrant: i})
			if err != nil {
				return nil, fmt.Errorf("%s, %s: %w", w.name, w.entrants[i].name, err)
			}
			results[i] = append(results[i], result)
		}
	}
	return results, nil
}
