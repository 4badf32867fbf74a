package protocol_test

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock/internal/protocol"
)

var echo = protocol.Echo{Waiter: 7, Stamp: 5, PlaceTTL: 20 * time.Second}

var messages = map[string]protocol.Message{
	"retry 7:5:20000000000":         {Echo: echo, Lasts: 20 * time.Second},
	"granted 7:5:20000000000":       {Echo: echo, Granted: true, Lasts: 20 * time.Second},
	"granted 7:5:20000000000 17250": {Echo: echo, Granted: true, Lasts: 2750 * ms},
	// This one is from a script that knows nothing of windows.
	"granted 7:5:20000000000;window=2750,due=1,quiet=0": {Echo: echo, Granted: true, Lasts: 20 * time.Second},
}

var garbledMessages = []string{
	"", "granted", "granted ", "granted -", "granted 7", "granted 7:5", "granted 7:5:9:1", "granted 7:-5:9", "granted 7:5:9 ",
	"granted 7:5:9 -1", "granted 7:5:9 1 2", "granted 7:5:9223372036854775808", "GRANTED 7:5:9", "evicted 7:5:9", "changed 7:5:9",
}

func TestEachMessageForAWaiterIsRead(t *testing.T) {
	for text, want := range messages {
		if got, err := protocol.ParseMessage(text); got != want || err != nil {
			t.Errorf("%q is read as %+v, %v; want %+v", text, got, err, want)
		}
	}
}

func TestGarbledMessageIsAnErrorAndNoGrant(t *testing.T) {
	for _, text := range garbledMessages {
		if got, err := protocol.ParseMessage(text); err == nil || got.Granted {
			t.Errorf("%q is read as %+v, %v", text, got, err)
		}
	}
}

func FuzzMessageIsOfOneKindAndGrantsNoMoreThanItsPlace(f *testing.F) {
	for text := range messages {
		f.Add(text)
	}
	for _, text := range append([]string{"granted 1:1:0 9223372036854775807", "evicted ff", "changed granted 7:5:9"}, garbledMessages...) {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		m, err := protocol.ParseMessage(text)
		_, eviction := protocol.ParseEviction(text)
		_, change := protocol.ParseChange(text)
		if flag(err == nil)+flag(eviction)+flag(change) > 1 {
			t.Fatalf("%q is a message of two kinds", text)
		}
		if m.Granted != (err == nil && strings.HasPrefix(text, "granted ")) || m.Lasts > m.PlaceTTL || m.Stamp < 0 {
			t.Fatalf("%q is read as %+v, %v", text, m, err)
		}
	})
}

func FuzzEchoRoundTrips(f *testing.F) {
	f.Add(int64(0), int64(0), int64(0), uint32(0))
	f.Add(int64(7), int64(time.Second), int64(time.Hour), uint32(17250))
	f.Add(int64(math.MaxInt64), int64(math.MaxInt64), int64(math.MaxInt64), uint32(math.MaxUint32))
	f.Fuzz(func(t *testing.T, waiter, stamp, placeTTL int64, short uint32) {
		sent := protocol.Echo{Waiter: waiter, Stamp: time.Duration(stamp), PlaceTTL: time.Duration(placeTTL)}
		got, err := protocol.ParseMessage(fmt.Sprintf("granted %v %d", sent, short))
		if min(waiter, stamp, placeTTL) < 0 {
			if err == nil {
				t.Fatalf("%v is accepted", sent)
			}
		} else if want := (protocol.Message{Echo: sent, Granted: true, Lasts: sent.PlaceTTL - time.Duration(short)*ms}); got != want {
			t.Fatalf("got %+v, %v; want %+v", got, err, want)
		}
	})
}

func FuzzEvictionAndChangeRoundTrip(f *testing.F) {
	for _, text := range []string{"", "job", " two words ", "changed \xff\n"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if hint, ok := protocol.ParseEviction("evicted " + protocol.HintOf(text).String()); !ok || hint != protocol.HintOf(text) {
			t.Errorf("the hint of %q comes back as %v, %v", text, hint, ok)
		}
		if key, ok := protocol.ParseChange("changed " + text); !ok || key != text {
			t.Errorf("the key %q comes back as %q, %v", text, key, ok)
		}
	})
}

// Workers of different releases must compute the same hint.
func TestHintIsFNV1a(t *testing.T) {
	if got := protocol.HintOf("a").String(); got != "af63dc4c8601ec8c" {
		t.Fatalf("the hint is %s", got)
	}
}

func TestEachManagerGetsAChannelOfItsOwnUnderOnePrefix(t *testing.T) {
	if a, b := protocol.NewChannel(), protocol.NewChannel(); a == b || !strings.HasPrefix(a, "watchlock:") || strings.Contains(a, " ") {
		t.Fatalf("the channels are %q and %q", a, b)
	}
}
