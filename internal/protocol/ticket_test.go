package protocol_test

import (
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock/internal/limits"
	"github.com/watchlock/watchlock/internal/protocol"
)

// releasedTicket is in the format that programs may have stored, and is for the lock "key".
const releasedTicket = "wl1.cae45f35.1800000.dG9rZW4"

var garbledTickets = []string{
	"", "token", "wl1...", "wl2.cae45f35.0.dG9rZW4", "wl1.cae45f35.0", releasedTicket + ".", "wl1.cae45f35.-1.dG9rZW4",
	"wl1.cae45f35.1e3.dG9rZW4", "wl1.cae45f35.9223372036855.dG9rZW4", "wl1.cae45f35.0.dG9rZW4=", "wl1.cae45f35.0.!", " " + releasedTicket,
}

func locks(keys ...string) (all []protocol.Keys) {
	for _, key := range keys {
		all = append(all, protocol.KeysOf(key, false))
	}
	return all
}

func TestTicketKeepsItsReleasedFormat(t *testing.T) {
	want := protocol.NewTicket(locks("key"), "token", 30*time.Minute)
	if got, err := protocol.ParseTicket(releasedTicket, locks("key")); got != want || err != nil || want.String() != releasedTicket {
		t.Fatalf("read %v, %v; wrote %v", got, err, want)
	}
}

func TestTicketIsForItsOwnKeysWithOrWithoutFencing(t *testing.T) {
	ticket := protocol.NewTicket(locks("ab", "c"), "token", 0).String()
	for _, others := range [][]string{{"ab"}, {"abc"}, {"a", "bc"}, {"ab", "c", "d"}} {
		if _, err := protocol.ParseTicket(ticket, locks(others...)); err == nil || !strings.Contains(err.Error(), "other keys") {
			t.Errorf("for %q it gives %v", others, err)
		}
	}
	if _, err := protocol.ParseTicket(ticket, []protocol.Keys{protocol.KeysOf("ab", true), protocol.KeysOf("c", true)}); err != nil {
		t.Error(err)
	}
}

func TestGarbledTicketIsRefused(t *testing.T) {
	for _, text := range garbledTickets {
		if got, err := protocol.ParseTicket(text, locks("key")); err == nil {
			t.Errorf("%q is read as %+v", text, got)
		}
	}
}

func FuzzTicketIsPrintableAndRoundTrips(f *testing.F) {
	f.Add("key", "token", int64(0))
	f.Add("a.b", "\xff.\n", int64(1))
	f.Add("{key}", "?>~", int64(-time.Hour))
	f.Add("key", "token", int64(limits.MaxDuration))
	f.Fuzz(func(t *testing.T, key, token string, nanoseconds int64) {
		minHold := min(time.Duration(nanoseconds), limits.MaxDuration)
		text := protocol.NewTicket(locks(key), token, minHold).String()
		if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
			t.Fatalf("%q is not one printable word", text)
		}
		got, err := protocol.ParseTicket(text, locks(key))
		if roundedUpBy := got.MinHold - max(minHold, 0); err != nil || got.Token != token || roundedUpBy < 0 || roundedUpBy >= ms {
			t.Fatalf("%q with %v comes back as %q with %v, %v", token, minHold, got.Token, got.MinHold, err)
		}
	})
}

func FuzzAcceptedTicketMeansTheSameWhenWrittenAgain(f *testing.F) {
	for _, text := range append([]string{releasedTicket, "wl1.cae45f35.1099511627775.eA"}, garbledTickets...) {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		ticket, err := protocol.ParseTicket(text, locks("key"))
		if err != nil {
			return
		}
		if again, err := protocol.ParseTicket(ticket.String(), locks("key")); again != ticket || err != nil || ticket.MinHold < 0 {
			t.Fatalf("%q is read as %+v, and then as %+v, %v", text, ticket, again, err)
		}
	})
}
