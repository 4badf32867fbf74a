package protocol_test

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock/internal/protocol"
)

// decode reads a reply that is written as JSON, and gives it the types that go-redis would.
// Text that is not JSON stands for itself.
func decode(text string) any {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	var reply any
	if decoder.Decode(&reply) != nil {
		return text
	}
	return withIntegers(reply)
}

func withIntegers(reply any) any {
	switch reply := reply.(type) {
	case json.Number:
		if n, err := reply.Int64(); err == nil {
			return n
		}
		n, _ := reply.Float64()
		return n
	case []any:
		for i := range reply {
			reply[i] = withIntegers(reply[i])
		}
	}
	return reply
}

// A script is one of those whose reply is a Reply.
type script struct {
	parse func(any) (protocol.Reply, error)
	gives map[string]protocol.Reply
	// spellings returns each way in which the script can say what was read from reply.
	spellings func(read protocol.Reply, reply any) []any
}

func flag(set bool) int64 {
	if set {
		return 1
	}
	return 0
}

var scripts = map[string]script{
	"acquire": {protocol.ParseAcquire, map[string]protocol.Reply{
		`1`:                         {OK: true, RetryIn: protocol.Never},
		`0`:                         {RetryIn: protocol.Never},
		`[1,0,1]`:                   {OK: true, Again: true},
		`[1,1700000000000001,0]`:    {OK: true, Fence: 1700000000000001},
		`[0,0,0]`:                   {},
		`[0,1500,7]`:                {RetryIn: 1500 * time.Millisecond, Arrival: 7},
		`[0,-1,0,"rival"]`:          {RetryIn: protocol.Never, Holder: "rival"},
		`[0,9223372036854775807,0]`: {RetryIn: protocol.Never},
	}, func(read protocol.Reply, reply any) []any {
		if read.OK {
			return []any{int64(1), []any{int64(1), read.Fence, flag(read.Again)}}
		}
		ms := read.RetryIn.Milliseconds()
		if read.RetryIn == protocol.Never { // which also stands for anything longer
			ms = -1
			if list, _ := reply.([]any); len(list) > 1 {
				if longer, _ := list[1].(int64); longer >= protocol.Never.Milliseconds() {
					ms = longer
				}
			}
		}
		return []any{int64(0), []any{int64(0), ms, read.Arrival}, []any{int64(0), ms, read.Arrival, read.Holder}}
	}},
	"extend": {protocol.ParseExtend, map[string]protocol.Reply{`1`: {OK: true}, `0`: {}},
		func(read protocol.Reply, _ any) []any { return []any{flag(read.OK)} }},
	"release": {protocol.ParseRelease, map[string]protocol.Reply{`1`: {OK: true}, `0`: {}, `[1,0,1]`: {OK: true, Revoked: true}},
		func(read protocol.Reply, _ any) []any {
			if read.Revoked {
				return []any{[]any{flag(read.OK), int64(0), int64(1)}}
			}
			return []any{flag(read.OK)}
		}},
}

// misshapen are replies that no script gives. Most are near to a refusal.
var misshapen = []string{
	`null`, `false`, `true`, `""`, `"0"`, `"OK"`, `2`, `-1`, `0.5`, `{}`, `[]`, `[0]`, `[1]`, `[0,0]`, `[[0,0,0]]`, `[[],[],[]]`,
	`["0",0,0]`, `[0,"5",0]`, `[0,5,"0"]`, `[0,null,0]`, `[0,-2,0]`, `[0,5,-1]`, `[0,5,0,7]`, `[0,5,0,"a","b"]`,
	`[2,0,0]`, `[1,-1,0]`, `[1,0,2]`, `[1,0,1,"more"]`,
}

func TestEachReplyOfAScriptIsRead(t *testing.T) {
	for name, s := range scripts {
		for text, want := range s.gives {
			if got, err := s.parse(decode(text)); got != want || err != nil {
				t.Errorf("%s's %s is read as %+v, %v; want %+v", name, text, got, err, want)
			}
		}
	}
}

func TestMisshapenReplyIsAnErrorThatNamesTheScript(t *testing.T) {
	for name, s := range scripts {
		for _, text := range misshapen {
			if got, err := s.parse(decode(text)); !errors.Is(err, protocol.ErrBadReply) || !strings.Contains(err.Error(), name+".lua") {
				t.Errorf("%s's %s is read as %+v, %v", name, text, got, err)
			}
		}
	}
}

func TestErrorQuotesLittleOfAReplyAndNoControlCharacter(t *testing.T) {
	_, err := protocol.ParseAcquire("\x1b[2J\n" + strings.Repeat("x", 1<<20))
	if text := err.Error(); len(text) > 500 || strings.ContainsAny(text, "\x1b\n") {
		t.Fatalf("the error has %d bytes: %.100q", len(text), text)
	}
}

// Whatever is accepted can be written again from what was read, so nothing else passes for a refusal.
func FuzzReplyIsAnErrorOrRoundTrips(f *testing.F) {
	for _, text := range misshapen {
		f.Add(text)
	}
	for text := range scripts["acquire"].gives {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		reply := decode(text)
		for name, s := range scripts {
			read, err := s.parse(reply)
			if err != nil {
				if !errors.Is(err, protocol.ErrBadReply) || read.OK {
					t.Fatalf("%s's %s is read as %+v, %v", name, text, read, err)
				}
				continue
			}
			same := false
			for _, spelling := range s.spellings(read, reply) {
				same = same || reflect.DeepEqual(spelling, reply)
			}
			if !same || read.RetryIn < 0 || read.RetryIn > protocol.Never || read.Fence < 0 || read.Arrival < 0 {
				t.Fatalf("%s's %s is accepted, as %+v", name, text, read)
			}
		}
	})
}
