//go:build unix

package supervise

import (
	"maps"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// A process is a descendant of this one. Where processes cannot be listed, one
// with a negative pid stands for the command's whole group.
type process struct {
	pid, group, session int
	name                string
	stopped             bool
	ignored             uint64 // a bit for each signal
	background          bool   // it or an ancestor looks deliberately left behind
}

func (p process) ignores(sig syscall.Signal) bool { return p.ignored>>(sig-1)&1 == 1 }

// startedInBackground looks for the marks that "&" and nohup leave: a script
// makes its background jobs ignore SIGINT and SIGQUIT, and nohup SIGHUP. If
// watchlock itself runs under nohup, every process has that mark.
func (p process) startedInBackground() bool {
	return p.ignores(unix.SIGINT) && p.ignores(unix.SIGQUIT) || p.ignores(unix.SIGHUP) && !signal.Ignored(unix.SIGHUP)
}

// A tree tells the command's processes from the daemons that it has started.
//
// A daemon is an orphan in a session of its own. But so is a foreground process
// with its own session, such as one under su or script, once a signal has killed
// its parent. The tree therefore remembers what each session was before that.
type tree struct {
	group    int          // the command's
	isDaemon map[int]bool // by session
}

// A lookMode says how far the present parents of processes can be believed.
type lookMode int

const (
	// undisturbed means that no signal has made orphans.
	undisturbed lookMode = iota
	// signalled means that one may have, but that the tree was looked at just
	// before. A session that has appeared since is judged as usual.
	signalled
	// surprised means that the command was killed since the last look. An
	// unknown session may have been its foreground, and is taken for that.
	surprised
)

// covered picks from a listing the descendants that are not daemons. Zombies are
// among them, since one may still have live threads.
func (t *tree) covered(children map[int][]process, mode lookMode) (covered []process) {
	if mode == undisturbed {
		t.isDaemon = map[int]bool{}
	}
	session, _ := unix.Getsid(0) // a process can always ask for its own
	for _, root := range children[os.Getpid()] {
		daemon, known := t.isDaemon[root.session]
		if !known {
			daemon = root.session != session && root.pid != t.group && mode != surprised
		}
		if t.isDaemon[root.session] = daemon; !daemon {
			covered = appendFamily(covered, root, children)
		}
	}
	for _, p := range covered {
		t.isDaemon[p.session] = false
	}
	return covered
}

// appendFamily takes p's descendants out of children as it goes, because a
// listing is no snapshot, and a reused ID could make a cycle in it.
func appendFamily(family []process, p process, children map[int][]process) []process {
	p.background = p.background || p.startedInBackground()
	family = append(family, p)
	own := children[p.pid]
	delete(children, p.pid)
	for _, child := range own {
		child.background = p.background
		family = appendFamily(family, child, children)
	}
	return family
}

// wholeGroup stands in for covered where processes cannot be listed. Nothing
// tells a background job from another there, so all count as background.
func (t *tree) wholeGroup() []process {
	if t.group == 0 || unix.Kill(-t.group, 0) != nil {
		return nil
	}
	return []process{{pid: -t.group, group: t.group, name: "process group", background: true}}
}

// signal sends sig to processes once each. The command's group gets it as a
// whole, which also reaches a child that was forked after the listing.
func (t *tree) signal(processes []process, sig syscall.Signal) {
	targets := map[int]bool{}
	for _, p := range processes {
		if p.group == t.group {
			p.pid = -t.group
		}
		targets[p.pid] = true
	}
	for _, pid := range slices.Sorted(maps.Keys(targets)) {
		_ = unix.Kill(pid, sig) // it may have ended since
	}
}
