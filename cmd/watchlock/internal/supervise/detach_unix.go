//go:build unix

package supervise

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// Detached returns the attributes of a process that outlives its caller's
// process group and terminal.
func Detached() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }

// Exists reports whether there is a process with this ID, whoever owns it.
func Exists(pid int) bool { return !errors.Is(unix.Kill(pid, 0), unix.ESRCH) }
