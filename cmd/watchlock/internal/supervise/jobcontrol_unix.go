//go:build unix

package supervise

import (
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The shell knows only this process's group, and the child has another. This
// file makes the two act as one job, and above all never lets this process stop,
// and with it the renewals, while the child runs on.

func (c *child) watchJobControl() {
	c.events = make(chan os.Signal, 16)
	signal.Notify(c.events, unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU, unix.SIGCONT, unix.SIGWINCH)
}

func (c *child) endJobControl() {
	if c.terminal.ownedBy(c.group) {
		c.takeTerminalBack()
	}
	c.reclaimAbandonedTerminal()
	signal.Stop(c.events)
	c.events = nil
	signal.Ignore(unix.SIGTTOU) // or a last message from the background would retry for ever
}

// reclaimAbandonedTerminal takes the terminal from a group that has no process
// left, where Ctrl-C would reach nobody. That may be a job of the command's own.
func (c *child) reclaimAbandonedTerminal() {
	if c.lent && c.terminal.abandoned() {
		c.takeTerminalBack()
	}
}

func (c *child) takeTerminalBack() {
	c.hadTerminal = true
	c.giveTerminal(unix.Getpgrp())
	if c.killedBy != 0 {
		c.terminal.restoreModes()
	}
}

func (c *child) onJobSignal(sig os.Signal) {
	switch sig {
	case unix.SIGWINCH:
		c.send(order{Verb: forward, Signal: unix.SIGWINCH})
	case unix.SIGTSTP:
		c.suspend()
	case unix.SIGCONT:
		// Past the deadline the child must not run again, and the lease is about to end.
		if c.suspended && time.Now().Before(c.lease.Deadline()) {
			c.suspended = false
			c.resume(interactive())
		}
	default: // a neighbour in the pipeline, such as a pager, wants the terminal
		if c.terminal.ownedBy(c.group) {
			c.giveTerminal(unix.Getpgrp())
			_ = unix.Kill(0, unix.SIGCONT)
		}
	}
}

func (c *child) onChildStopped(sig syscall.Signal) {
	wantsTerminal := sig == unix.SIGTTIN || sig == unix.SIGTTOU
	switch {
	case c.suspended:
	case wantsTerminal && (c.terminal.inForeground() || c.terminal.ownedBy(c.group)):
		c.resume(true)
	case wantsTerminal:
		c.suspend()
	case !c.terminal.ownedBy(c.group): // whoever stopped it can continue it, with the lock still held
	case c.terminal.hasJobControl():
		c.suspend()
	case sig == unix.SIGTSTP: // no shell is there to continue it
		c.resume(false)
	}
}

// suspend stops the command's processes and then the job, which the shell will continue.
func (c *child) suspend() {
	if c.suspended || !c.terminal.hasJobControl() {
		return
	}
	c.suspended, c.lent = true, false
	c.send(order{Verb: suspend})
	if c.terminal.ownedBy(c.group) {
		c.giveTerminal(unix.Getpgrp())
	}
	c.ignoring(unix.SIGTSTP, func() { _ = unix.Kill(0, unix.SIGTSTP) })
	_ = unix.Kill(os.Getpid(), unix.SIGSTOP) // Go cannot restore SIGTSTP's default action
}

func (c *child) resume(withTerminal bool) {
	if withTerminal && c.terminal.inForeground() {
		c.lent = true
		c.giveTerminal(c.group)
	}
	c.resumes++
	c.send(order{Verb: resume})
}

func (c *child) giveTerminal(group int) {
	// From the background, this is allowed only while SIGTTOU is ignored.
	c.ignoring(unix.SIGTTOU, func() { c.terminal.setForeground(group) })
}

func (c *child) ignoring(sig os.Signal, do func()) {
	signal.Ignore(sig)
	if do(); c.events != nil {
		signal.Notify(c.events, sig)
	}
}

// passOnInterrupt makes Ctrl-C end a calling script or loop too. A shell stops
// only if it gets SIGINT itself, and its command dies of it.
func (c *child) passOnInterrupt() {
	if c.killedBy != unix.SIGINT || !c.terminal.inForeground() || !c.forwarded && !c.hadTerminal {
		return
	}
	target := 0 // the whole job, which the terminal passed over
	if c.forwarded {
		target = os.Getpid()
	}
	signal.Reset(unix.SIGINT)
	_ = unix.Kill(target, unix.SIGINT)
	time.Sleep(time.Second) // another thread may be the one to take it
}
