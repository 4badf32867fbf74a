package main

import "syscall"

// dieWithParent keeps the child from running on once nothing renews its lock.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }
