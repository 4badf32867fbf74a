package main

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/internal/testredis"
)

func (r *rig) awaitWaiters(n int) {
	r.Helper()
	testredis.Eventually(r.T, "the queue has "+strconv.Itoa(n), func() bool { return len(r.state().Waiters) == n })
}

func TestStatusShowsHoldersAndWaiters(t *testing.T) {
	r := newRig(t)
	r.start("status", "k").exits(0, "k free")
	lease := r.hold("k")
	waited := make(chan error)
	go func() { waited <- r.locks.Mutex("k", watchlock.WithLabel("next")).Lock(t.Context()) }()
	r.awaitWaiters(1)
	r.start("status", "k").exits(0, "k mutex holding - rival", lease.Token(), "k mutex waiting - next")
	r.start("status", "--json", "k").exits(0, `"kind": "mutex"`, `"holders": [ { "token": "`+lease.Token(), `"label": "next"`)
	r.must(lease.Release(t.Context()))
	r.must(<-waited)
}

func TestListShowsMatchingLocksInOrder(t *testing.T) {
	r := newRig(t)
	r.start("list", "--json").exits(0, "[]")
	for _, key := range []string{"job:b", "other", "job:a"} {
		r.hold(key)
	}
	r.must(r.mini.Set("job:data", "value"))
	var locks []lockJSON
	r.must(json.Unmarshal([]byte(r.start("list", "--json", "job:*").exits(0)), &locks))
	if keys := strings.Join(mapped(locks, func(l lockJSON) string { return l.Key }), " "); keys != "job:a job:b" {
		t.Errorf("listed %q", keys)
	}
}

func TestHostileTextCannotReachTheTerminal(t *testing.T) {
	r := newRig(t)
	const hostile = "a\x1b[2J\r\u009b\u202e\x7f\U000e0001z"
	r.hold(hostile, watchlock.WithLabel(hostile+"\xff"))
	for status, lines := range map[int][][]string{
		0:           {{"list"}, {"list", "--json"}, {"status", hostile}, {"revoke", hostile}},
		exitRefused: {{"revoke", hostile, "--token", hostile}},
		exitUsage:   {{"list", "--" + hostile}},
	} {
		for _, args := range lines {
			output := r.start(args...).exits(status, "[2J")
			if !utf8.ValidString(output) || strings.ContainsAny(output, "\x1b\r\u009b\u202e\x7f\U000e0001") {
				t.Errorf("%q printed %q", args, output)
			}
		}
	}
}

func TestJSONKeepsEveryByte(t *testing.T) {
	r := newRig(t)
	const key, label = "k\xff", "l\u202e\U000e0001"
	r.hold(key, watchlock.WithLabel(label))
	var locks []lockJSON
	r.must(json.Unmarshal([]byte(r.start("list", "--json").exits(0)), &locks))
	if len(locks) != 1 || string(locks[0].KeyBytes) != key || locks[0].Holders[0].Label != label {
		t.Errorf("got %+v", locks)
	}
}
