//go:build unix

package main

import (
	"os"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// A terminal is the controlling terminal. A nil one answers every question with no.
type terminal struct {
	fd    int
	modes *term.State
}

// openTerminal returns nil if there is none. It stays open until the exit.
func openTerminal() *terminal {
	fd, err := unix.Open("/dev/tty", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	t := &terminal{fd: fd}
	if t.inForeground() { // otherwise the modes are another job's
		t.modes, _ = term.GetState(fd)
	}
	return t
}

// interactive reports whether the child should have the terminal from the start.
// In a pipeline it gets it only on asking, since a neighbour may need it more.
func interactive() bool {
	return term.IsTerminal(int(os.Stdin.Fd())) && term.IsTerminal(int(os.Stdout.Fd()))
}

func (t *terminal) ownedBy(group int) bool {
	if t == nil {
		return false
	}
	owner, err := unix.IoctlGetInt(t.fd, unix.TIOCGPGRP)
	return err == nil && owner == group && group != 0
}

func (t *terminal) inForeground() bool { return t.ownedBy(unix.Getpgrp()) }

// hasJobControl reports whether a shell made this process's group, and so can
// continue it. None did under "ssh -t" or "docker run -t".
func (t *terminal) hasJobControl() bool {
	session, err := unix.Getsid(0)
	return t != nil && err == nil && session != unix.Getpgrp()
}

func (t *terminal) setForeground(group int) {
	_ = unix.IoctlSetPointerInt(t.fd, unix.TIOCSPGRP, group) // the terminal may have hung up
}

// restoreModes undoes what a killed child had no chance to, such as raw mode.
func (t *terminal) restoreModes() {
	if t.modes != nil {
		_ = term.Restore(t.fd, t.modes)
	}
}
