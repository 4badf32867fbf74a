package main

import (
	"strings"
	"testing"
	"time"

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

func TestRevokeSaysWhenTheHoldWillEnd(t *testing.T) {
	r := newRig(t)
	r.must(r.mini.Set("forever", "value"))
	r.start("revoke", "--token=value", "forever").exits(0, "never expires", "--now")
	r.start("revoke", "--now", "--token=value", "forever").exits(0)

	r.must(r.mini.Set("foreign", "value"))
	r.mini.SetTTL("foreign", 90*time.Minute-time.Second)
	r.hold("held", watchlock.WithMinHold(23*time.Hour-time.Second))
	r.must(r.hold("cooling", watchlock.WithMinHold(23*time.Hour-time.Second)).Release(t.Context()))
	for args, want := range map[string]struct {
		end    string
		sooner bool
	}{"foreign --token=value": {"1h29m", false}, "held": {"22h59m", true}, "cooling": {"22h59m", false}} {
		output := r.start(append([]string{"revoke"}, strings.Fields(args)...)...).exits(0, "ends in "+want.end)
		if strings.Contains(output, "sooner if the holder unlocks and has no minimum hold") != want.sooner {
			t.Errorf("revoke %s: %s", args, output)
		}
	}
	r.start("revoke", "--now", "cooling").exits(0)
	r.start("status", "cooling").exits(0, "cooling free")
}
