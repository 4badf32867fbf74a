package supervise

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"
)

// Init does nothing, since Windows needs no guardian.
func Init() {}

// Executable returns a path that starts this program again.
func Executable() (string, error) { return os.Executable() }

// A Supervisor runs commands, one at a time.
type Supervisor struct{ signals chan os.Signal }

// New returns a Supervisor.
func New(func(string)) *Supervisor {
	s := &Supervisor{signals: make(chan os.Signal, 16)}
	// The console sends these to the command itself, so they need only be outlived.
	signal.Notify(s.signals, os.Interrupt, syscall.SIGTERM)
	return s
}

// Signals yields the signals that come while no command runs.
func (s *Supervisor) Signals() <-chan os.Signal { return s.signals }

// Cancel returns the exit status for a signal that came before the command began.
func (s *Supervisor) Cancel(sig os.Signal) int { return signalStatusBase + int(sig.(syscall.Signal)) }

// Run runs cmd to its end, and ends all of its processes if the lease ends first.
// It then calls release, also if cmd could not be started. If release reports a
// loss, background processes are ended too.
func (s *Supervisor) Run(cmd Command, lease Lease, release func(succeeded bool) (lost bool)) (Result, error) {
	job, err := newJobObject()
	if err != nil {
		release(false)
		return Result{}, fmt.Errorf("making a job object: %w", err)
	}
	defer job.close()
	result, err := s.run(cmd, lease, job)
	if lost := release(err == nil && result.succeeded()); lost {
		job.terminate()
	}
	return result, err
}

func (s *Supervisor) run(c Command, lease Lease, job jobObject) (Result, error) {
	cmd := &exec.Cmd{Path: c.Path, Args: c.Args, Env: c.Env, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	if err := cmd.Start(); err != nil {
		return Result{}, err
	}
	if err := job.add(cmd.Process); err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		return Result{}, fmt.Errorf("putting the command in a job object: %w", err)
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = cmd.Wait() // ProcessState has the status
	}()
	select {
	case <-ended:
	case <-lease.Context().Done():
		job.terminate()
		<-ended
	}
	interrupted := len(s.signals) > 0
	if interrupted { // the rest have had the same Ctrl-C, and may be cleaning up
		job.awaitEmpty(lease.Context().Done(), time.After(c.Grace))
		job.terminate()
	}
	return Result{Status: cmd.ProcessState.ExitCode(), Interrupted: interrupted}, nil
}

// Close does nothing, since the console has told the caller of any Ctrl-C.
func (s *Supervisor) Close() {}
