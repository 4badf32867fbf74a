package main

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"time"

	"github.com/watchlock/watchlock/internal/testredis"
)

const (
	trialVariable = "WATCHLOCK_BENCH_TRIAL"
	trialTimeout  = 5 * time.Minute
)

// A trial is one entrant's run of one work. It has a process of its own, so that
// no library inherits the heap or the goroutines of another.
type trial struct {
	At      endpoint
	Work    string
	Entrant int
}

func startTrial(t trial) (figures, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(t)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), trialTimeout+3**duration)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
	cmd.Env, cmd.Stderr = append(os.Environ(), trialVariable+"="+string(text)), os.Stderr
	testredis.DieWithParent(cmd)
	output, err := cmd.Output()
	if err != nil {
		return nil, err
	}
	var result figures
	return result, json.Unmarshal(output, &result)
}

// runOwnTrial is the other end of startTrial.
func runOwnTrial() error {
	var t trial
	if err := json.Unmarshal([]byte(os.Getenv(trialVariable)), &t); err != nil {
		return err
	}
	entrant := works[slices.IndexFunc(works, func(w work) bool { return w.name == t.Work })].entrants[t.Entrant]
	run := entrant.run
	if strings.HasPrefix(entrant.name, "watchlock") {
		run = withMemoryProfile(withCPUProfile(run))
	}
	result, err := run(t.At)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

type runner = func(endpoint) (figures, error)

func withCPUProfile(run runner) runner {
	if *cpuProfile == "" {
		return run
	}
	return func(at endpoint) (figures, error) {
		file, err := os.Create(*cpuProfile)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return nil, err
		}
		defer pprof.StopCPUProfile()
		return run(at)
	}
}

func withMemoryProfile(run runner) runner {
	if *memProfile == "" {
		return run
	}
	return func(at endpoint) (figures, error) {
		file, err := os.Create(*memProfile)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		runtime.MemProfileRate = 4096 // the default takes too few samples of a short trial
		result, err := run(at)
		runtime.GC() // the profile is as of the last collection
		return result, errors.Join(err, pprof.Lookup("allocs").WriteTo(file, 0))
	}
}
