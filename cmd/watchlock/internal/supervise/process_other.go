//go:build unix && !linux

package supervise

import (
	"os"
	"syscall"
)

// These systems get by without Linux's means, and so reach only the command's
// process group.

func adoptOrphans()                            {}
func dieWithParent(*syscall.SysProcAttr)       {}
func setName(string)                           {}
func listProcesses() (map[int][]process, bool) { return nil, false }

// Executable returns a path that starts this program again.
func Executable() (string, error) {
	if path, err := os.Executable(); err == nil {
		return path, nil
	}
	return lookUpSelf()
}
