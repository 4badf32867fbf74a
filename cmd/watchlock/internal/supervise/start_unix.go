//go:build unix

package supervise

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
)

// startGuardian returns the guardian's process ID, and the link to it.
func startGuardian() (pid int, link *os.File, err error) {
	self, err := Executable()
	if err != nil {
		return 0, nil, err
	}
	link, theirs, err := newLink()
	if err != nil {
		return 0, nil, err
	}
	defer theirs.Close()
	// In a group of its own, it outlives a SIGKILL to watchlock's or the command's.
	pid, err = spawn(self, []string{guardianName, strconv.Itoa(int(theirs.Fd()))}, os.Environ(), &syscall.SysProcAttr{Setpgid: true})
	if err != nil {
		_ = link.Close()
		return 0, nil, err
	}
	return pid, link, nil
}

// start runs the command as the leader of a new process group.
func start(l launch) (pid int, err error) {
	attr := &syscall.SysProcAttr{Setpgid: true}
	dieWithParent(attr)
	if tty, err := openTTY(); err == nil && l.Terminal {
		attr.Foreground, attr.Ctty = true, tty
	}
	c := l.Command
	pid, err = spawn(c.Path, c.Args, c.Env, attr)
	if errors.Is(err, syscall.ENOEXEC) && isText(c.Path) { // a script with no #! line, as a shell would take it
		return spawn("/bin/sh", append([]string{"sh", "--", c.Path}, c.Args[1:]...), c.Env, attr)
	}
	return pid, err
}

// isText tells a script from a program for another machine by its first line.
func isText(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	line, _ := bufio.NewReader(file).ReadSlice('\n') // or as much as there is, up to the buffer's size
	return !slices.Contains(line, 0)
}

// spawn leaves the reaping to wait4, since os/exec cannot report stops or orphans.
func spawn(path string, args, env []string, attr *syscall.SysProcAttr) (pid int, err error) {
	return syscall.ForkExec(path, args, &syscall.ProcAttr{Env: env, Files: []uintptr{0, 1, 2}, Sys: attr})
}

// lookUpSelf finds this program as the shell did.
func lookUpSelf() (string, error) {
	path, err := exec.LookPath(os.Args[0])
	if errors.Is(err, exec.ErrDot) {
		err = nil
	}
	return path, err
}
