package main

import "syscall"

// dieWithParent covers a parent that is killed while its child is stopped.
func dieWithParent() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
