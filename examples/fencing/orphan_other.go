//go:build unix && !linux

package main

import "syscall"

// dieWithParent covers a parent that is killed while its child is stopped: that
// orphans the child's process group, which then gets SIGHUP and SIGCONT.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true}
}
