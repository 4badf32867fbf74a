package main

import (
	"context"
	"encoding/json"
	"os"
	"os/exec"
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
	Addr, Work string
	Entrant    int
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
	ctx, cancel := context.WithTimeout(context.Background(), trialTimeout+*duration)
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
	if *profile != "" && strings.HasPrefix(entrant.name, "watchlock") {
		file, err := os.Create(*profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	result, err := entrant.run(t.Addr)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}
