package supervise

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// adoptOrphans makes this process, and not init, the parent of any descendant
// whose own parent ends.
func adoptOrphans() {
	_ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) // Linux has had it since 3.4
}

// dieWithParent covers the command's first process even if watchlock and the
// guardian are killed together.
func dieWithParent(attr *syscall.SysProcAttr) { attr.Pdeathsig = syscall.SIGKILL }

// Executable returns a path that starts this program again, even if an upgrade
// has replaced its file since.
func Executable() (string, error) {
	const self = "/proc/self/exe"
	if _, err := os.Stat(self); err != nil {
		return lookUpSelf()
	}
	return self, nil
}

// setName sets what ps and top show, which would otherwise be "exe".
func setName(name string) {
	_ = os.WriteFile("/proc/self/comm", []byte(name), 0) // it is only a courtesy
}

// listProcesses returns every process by its parent's ID. It reports false if
// /proc is missing, or is that of another PID namespace.
func listProcesses() (children map[int][]process, ok bool) {
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return nil, false
	}
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, false
	}
	children = map[int][]process{}
	for _, entry := range entries {
		if _, err := strconv.Atoi(entry.Name()); err != nil {
			continue
		}
		stat, _ := os.ReadFile("/proc/" + entry.Name() + "/stat") // empty if it has gone since
		if p, parent, ok := parseStat(string(stat)); ok {
			children[parent] = append(children[parent], p)
		}
	}
	return children, true
}

// parseStat reads the format of proc_pid_stat(5), in which the name may hold
// any text, even a parenthesis.
func parseStat(stat string) (p process, parent int, ok bool) {
	const state, ppid, pgrp, session, sigignore = 0, 1, 2, 3, 30 // counted from after the name
	begin, end := strings.Index(stat, " ("), strings.LastIndex(stat, ") ")
	fields := strings.Fields(stat[end+1:])
	if begin < 0 || end < begin || len(fields) <= sigignore {
		return process{}, 0, false
	}
	p = process{name: stat[begin+2 : end], stopped: fields[state] == "T"}
	numbers := strings.Join([]string{stat[:begin], fields[ppid], fields[pgrp], fields[session], fields[sigignore]}, " ")
	_, err := fmt.Sscan(numbers, &p.pid, &parent, &p.group, &p.session, &p.ignored)
	return p, parent, err == nil
}
