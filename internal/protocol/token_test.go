package protocol_test

import (
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock/internal/limits"
	"github.com/watchlock/watchlock/internal/protocol"
)

const uuid7 = "017f22e2-79b0-7cc3-98c4-dc0c0c07398f"

var foreignTokens = []string{
	"", "@", "plain", uuid7, strings.ToUpper(uuid7) + "@host", strings.ReplaceAll(uuid7, "-", "") + "@host", "urn:uuid:" + uuid7 + "@host",
	"017f22e2-79b0-4cc3-98c4-dc0c0c07398f@host", protocol.Revoked.Mark(uuid7 + "@host"),
}

func TestTokenTellsWhenAndByWhomItWasMade(t *testing.T) {
	made, label, ok := protocol.ParseToken(uuid7 + "@me@host")
	if !ok || label != "me@host" || !made.Equal(time.Date(2022, 2, 22, 19, 22, 22, 0, time.UTC)) {
		t.Fatalf("got %v, %q, %v", made, label, ok)
	}
}

func TestForeignTokenIsNotTakenForOurs(t *testing.T) {
	for _, token := range foreignTokens {
		if _, _, ok := protocol.ParseToken(token); ok {
			t.Errorf("%q passes for a token of ours", token)
		}
	}
}

func TestUsersTokenMustHaveABoundedLengthAndNoReservedName(t *testing.T) {
	longest := strings.Repeat("x", limits.MaxTokenBytes)
	for token, valid := range map[string]bool{
		"x": true, longest: true, "watchlock": true, "my watchlock:": true,
		"": false, longest + "x": false, "watchlock:size": false, protocol.Detached.Mark("x"): false,
	} {
		if err := protocol.CheckToken(token); (err == nil) != valid {
			t.Errorf("%.30q gives %v", token, err)
		}
	}
}

func FuzzLabelRoundTripsThroughANewToken(f *testing.F) {
	for _, label := range []string{"", "host:12", "@a@b", "\xff\n "} {
		f.Add(label)
	}
	f.Fuzz(func(t *testing.T, label string) {
		token, err := protocol.NewToken(label)
		other, _ := protocol.NewToken(label)
		made, got, ok := protocol.ParseToken(token)
		if err != nil || token == other || !ok || got != label || time.Since(made).Abs() > time.Minute {
			t.Fatalf("%q (%v) is read as %v, %q, %v; the next is %q", token, err, made, got, ok, other)
		}
	})
}

func FuzzTokenSurvivesItsMarkers(f *testing.F) {
	for _, token := range append([]string{uuid7 + "@watchlock:revoked:", "revoked:x"}, foreignTokens...) {
		f.Add(token)
	}
	f.Fuzz(func(t *testing.T, token string) {
		if _, label, ok := protocol.ParseToken(token); ok && token[len(uuid7):] != "@"+label {
			t.Fatalf("%q has the label %q", token, label)
		}
		if protocol.CheckToken(token) != nil {
			return
		}
		for _, marker := range []protocol.Marker{protocol.Revoked, protocol.Cooling, protocol.Detached} {
			stored := marker.Mark(token)
			if _, marked := marker.Unmark(token); marked || protocol.CheckToken(stored) == nil {
				t.Fatalf("the token %q and its marker %q can be confused", token, stored)
			}
			if got, marked := marker.Unmark(stored); got != token || !marked || protocol.Unmarked(stored) != token {
				t.Fatalf("%q does not give back %q", stored, token)
			}
			if marker != protocol.Revoked && protocol.Unmarked(protocol.Revoked.Mark(stored)) != token {
				t.Fatalf("%q, once revoked, does not give back %q", stored, token)
			}
		}
	})
}
