//go:build unix && !linux

package main

import "syscall"

// dieWithParent does nothing: it needs Linux's parent-death signal.
func dieWithParent(*syscall.SysProcAttr) {}
