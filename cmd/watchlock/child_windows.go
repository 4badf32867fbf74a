package main

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/windows"

	"github.com/watchlock/watchlock"
)

// The console sends these to the child itself, so they need only be outlived.
var forwardedSignals = []os.Signal{os.Interrupt, syscall.SIGTERM}

// A child is the command, in a job object that stands in for a process group.
type child struct{ group windows.Handle }

// run returns the child's exit status once it has ended. If the lease ends
// first, it stops the whole group.
func (c *child) run(cmd *exec.Cmd, lease *watchlock.Lease, grace time.Duration, _ <-chan os.Signal) (int, error) {
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	if err := c.enclose(cmd.Process); err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		return 0, fmt.Errorf("putting the command in a job object: %w", err)
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = cmd.Wait() // ProcessState has the status
	}()
	select {
	case <-ended:
	case <-lease.Context().Done():
		c.stop(lease, grace)
		<-ended
	}
	return cmd.ProcessState.ExitCode(), nil
}

func (c *child) enclose(process *os.Process) (err error) {
	if c.group, err = windows.CreateJobObject(nil, nil); err != nil {
		return err
	}
	if gone := process.WithHandle(func(handle uintptr) {
		err = windows.AssignProcessToJobObject(c.group, windows.Handle(handle))
		if state, _ := windows.WaitForSingleObject(windows.Handle(handle), 0); state == windows.WAIT_OBJECT_0 {
			err = nil // it has ended already
		}
	}); gone != nil {
		return gone
	}
	return err
}

// stop ends the whole group at once, since Windows has no SIGTERM to send.
func (c *child) stop(*watchlock.Lease, time.Duration) {
	_ = windows.TerminateJobObject(c.group, exitLost) // it may be empty by now
}

// cancel returns the exit status for a signal that came before the child began.
func (c *child) cancel(sig os.Signal) int { return exitSignalBase + int(sig.(syscall.Signal)) }

func (c *child) passOnInterrupt() {}
