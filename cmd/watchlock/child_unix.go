//go:build unix

package main

import (
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/watchlock/watchlock"
)

var forwardedSignals = []os.Signal{unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM}

// A child is the command, and the process group that it leads. One goroutine
// starts, signals and reaps it.
type child struct {
	pid      int
	ended    bool // the leader has been reaped
	status   int
	killedBy syscall.Signal
	stopped  bool // stop has run

	terminal    *terminal // nil without a controlling terminal
	events      chan os.Signal
	suspended   bool
	hadTerminal bool // when it ended
	forwarded   bool // a SIGINT reached this process, and not only the child
}

// run returns the child's exit status once it has ended. If the lease ends
// first, it stops the whole group.
func (c *child) run(cmd *exec.Cmd, lease *watchlock.Lease, grace time.Duration, signals <-chan os.Signal) (int, error) {
	// Linux sends the parent-death signal when the thread that forked ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	exits := make(chan os.Signal, 1) // apart from events, so that none crowds it out
	signal.Notify(exits, unix.SIGCHLD)
	defer signal.Stop(exits)
	c.terminal = openTerminal()
	c.watchJobControl()
	defer c.endJobControl()

	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	dieWithParent(cmd.SysProcAttr)
	lent := c.terminal.inForeground() && interactive()
	if lent {
		cmd.SysProcAttr.Foreground, cmd.SysProcAttr.Ctty = true, c.terminal.fd
	}
	if err := cmd.Start(); err != nil {
		if lent { // the child takes the terminal before its exec fails
			c.giveTerminal(unix.Getpgrp())
		}
		return 0, err
	}
	c.pid = cmd.Process.Pid
	_ = cmd.Process.Release() // reap takes the place of Wait, which cannot report stops

	for !c.ended && lease.Context().Err() == nil {
		select {
		case <-exits:
			if sig := c.reap(); sig != 0 {
				c.onChildStopped(sig)
			}
		case sig := <-signals:
			c.forwarded = c.forwarded || sig == unix.SIGINT
			c.signal(sig.(syscall.Signal))
		case sig := <-c.events:
			c.onJobSignal(sig, lease)
		case <-lease.Context().Done():
		}
	}
	if lease.Context().Err() != nil {
		c.stop(lease, grace)
	}
	for !c.ended { // killed, but perhaps in a system call that cannot be interrupted
		<-exits
		c.reap()
	}
	return c.status, nil
}

// reap notes the leader's end, or returns the signal that has stopped it.
func (c *child) reap() (stoppedBy syscall.Signal) {
	if c.ended {
		return 0
	}
	var status unix.WaitStatus
	switch pid, _ := unix.Wait4(c.pid, &status, unix.WNOHANG|unix.WUNTRACED, nil); {
	case pid != c.pid:
	case status.Exited():
		c.ended, c.status = true, status.ExitStatus()
	case status.Signaled():
		c.ended, c.status, c.killedBy = true, exitSignalBase+int(status.Signal()), status.Signal()
	case status.Stopped():
		return status.StopSignal()
	default: // how the BSDs report SIGSTOP
		return unix.SIGSTOP
	}
	return 0
}

func (c *child) signal(sig syscall.Signal) {
	_ = unix.Kill(-c.pid, sig) // the group may be empty by now
	if c.ended {
		return
	}
	// An interactive shell, for one, may move to another group.
	if group, err := unix.Getpgid(c.pid); err == nil && group != c.pid {
		_ = unix.Kill(c.pid, sig)
	}
}

// cancel notes that sig came before the child began, and returns the exit status.
func (c *child) cancel(sig os.Signal) int {
	c.terminal, c.killedBy, c.forwarded = openTerminal(), sig.(syscall.Signal), true
	return exitSignalBase + int(c.killedBy)
}
