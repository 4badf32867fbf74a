package main

import (
	"testing"

	"github.com/watchlock/watchlock"
)

func TestRevokeKeepsTheKeyTakenUnlessNow(t *testing.T) {
	r := newRig(t)
	r.hold("k")
	r.start("revoke", "k").exits(0, "revoked k")
	if holders := r.state().Holders; len(holders) != 1 || holders[0].Status != watchlock.StatusRevoked {
		t.Fatalf("after revoke: %+v", holders)
	}
	r.start("revoke", "--now", "k").exits(0, "released k")
	r.start("revoke", "k").exits(exitRefused, "k is not held")
}

func TestRevokeTouchesAForeignKeyOnlyByItsToken(t *testing.T) {
	r := newRig(t)
	r.must(r.mini.Set("k", "value"))
	r.start("revoke", "--now", "k").exits(exitRefused, "--token")
	r.start("revoke", "--now", "--token", "wrong", "k").exits(exitRefused, "not held by wrong")
	r.mini.CheckGet(t, "k", "value")
	r.start("revoke", "--now", "--token", "value", "k").exits(0)
	if r.mini.Exists("k") {
		t.Error("the key is still there")
	}
}

func TestRevokeDoesNotChooseAmongHolders(t *testing.T) {
	r := newRig(t)
	first, err := r.locks.RWMutex("k").TryRLock(t.Context())
	r.must(err)
	second, err := r.locks.RWMutex("k").TryRLock(t.Context())
	r.must(err)
	r.start("revoke", "--now", "k").exits(exitRefused, "2 holders")
	r.start("revoke", "--now", "--token", first.Token(), "k").exits(0)
	if holders := r.state().Holders; len(holders) != 1 || holders[0].Token != second.Token() {
		t.Errorf("left %+v", holders)
	}
}
