package protocol_test

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/watchlock/watchlock/internal/protocol"
)

const ms = time.Millisecond

// pages are replies of inspect.lua, all at the server's time 1000.
var pages = map[string]protocol.Snapshot{
	`["none",-2,1000,[],[],"",[]]`:   {Layout: protocol.Absent},
	`["hash",-1,1000,[],[],"",[]]`:   {Layout: protocol.Other, TTL: -ms},
	`["string",50,1000,[],[],"",[]]`: {Layout: protocol.Other, TTL: 50 * ms},
	`["string",50,1000,["A"],[],"",["A","990"]]`: {
		Layout: protocol.String, TTL: 50 * ms,
		Holders: []protocol.Entry{{Stored: "A", Weight: 1, TTL: 50 * ms, Since: time.UnixMilli(990)}},
	},
	`["zset",70,1000,["watchlock:size","-5","lapsed","999","A","1000","watchlock:weight:B","-3","B","1070"],[],"1070 1 0",["B","900"]]`: {
		Layout: protocol.Shared, Size: 5, TTL: 70 * ms, Next: "1070 1 0",
		Holders: []protocol.Entry{{Stored: "A", Weight: 1}, {Stored: "B", Weight: 3, TTL: 70 * ms, Since: time.UnixMilli(900)}},
	},
	`["none",-2,1000,[],[
		"1000 -1 1 c n lapsed",
		"1500 -1 1 c n no window",
		"1600 -1 1 c n;window=9,due=1000,quiet=0 absent",
		"1700 5 2 c n;window=9,resize,due=1001,quiet=0 due soon",
		"1800 0 1 c n;window=9,due=900,quiet=1 quiet",
		"no place at all"],"",[]]`: {
		Layout: protocol.Absent,
		Waiters: []protocol.Entry{
			{Stored: "no window", Weight: 1, TTL: 500 * ms},
			{Stored: "due soon", Weight: 2, TTL: 700 * ms},
			{Stored: "quiet", Weight: 1, TTL: 800 * ms},
		},
	},
}

var misshapenPages = append([]string{
	`0`, `1`, `["none",-2,1000,[],[]]`, `[0,-2,1000,[],[],"",[]]`, `["none","-2",1000,[],[],"",[]]`, `["none",-2,null,[],[],"",[]]`,
	`["string",5,1000,"A",[],"",[]]`, `["string",5,1000,[1],[],"",[]]`, `["string",5,1000,["A","1001"],[],"",[]]`,
	`["none",-2,1000,[],[7],"",[]]`, `["none",-2,1000,[],[],0,[]]`, `["none",-2,1000,[],[],"",null]`,
	`["zset",5,1000,["A"],[],"",[]]`, `["zset",5,1000,["A","soon"],[],"",[]]`, `["list",5,1000,["A","1001"],[],"",[]]`,
	`["string",5,1000,["A"],[],"",["A"]]`, `["string",5,1000,["A"],[],"",["A","once"]]`,
}, misshapen...)

func TestPageShowsOnlyLiveHoldersAndPresentWaiters(t *testing.T) {
	for text, want := range pages {
		if got, err := protocol.ParseInspect(decode(text)); !reflect.DeepEqual(got, want) || err != nil {
			t.Errorf("%s is read as\n%+v, %v; want\n%+v", text, got, err, want)
		}
	}
}

func TestMisshapenPageIsAnErrorAndNeverAFreeLock(t *testing.T) {
	for _, text := range misshapenPages {
		if got, err := protocol.ParseInspect(decode(text)); !errors.Is(err, protocol.ErrBadReply) {
			t.Errorf("%s is read as %+v, %v", text, got, err)
		}
	}
}

func FuzzPageIsAnErrorOrConsistent(f *testing.F) {
	for text := range pages {
		f.Add(text)
	}
	for _, text := range misshapenPages {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		reply := decode(text)
		page, err := protocol.ParseInspect(reply)
		if err != nil {
			if !errors.Is(err, protocol.ErrBadReply) {
				t.Fatalf("%s gives %v", text, err)
			}
			return
		}
		consistent := (page.Layout == protocol.Absent) == (reply.([]any)[0] == "none")
		switch page.Layout {
		case protocol.String:
			consistent = consistent && len(page.Holders) == 1
		case protocol.Absent, protocol.Other:
			consistent = consistent && len(page.Holders) == 0
		}
		for _, holder := range page.Holders {
			consistent = consistent && holder.Weight >= 1
		}
		if !consistent {
			t.Fatalf("%s is read as %+v", text, page)
		}
	})
}

// A token is the user's text, and may look like any other part of a page.
func FuzzAnyTokenRoundTripsThroughAPage(f *testing.F) {
	for _, token := range []string{"A", " two  words ", "line\nbreak", "\xff\x00", "n;window=1,due=1,quiet=0 x", ",due=1,quiet=0 "} {
		f.Add(token, uint16(2), uint32(500))
	}
	f.Fuzz(func(t *testing.T, token string, extraWeight uint16, lasts uint32) {
		if token == "" || strings.HasPrefix(token, "watchlock:") {
			return
		}
		const now = int64(1_700_000_000_000)
		weight, expiry := int(extraWeight)+1, now+int64(lasts)+1
		page, err := protocol.ParseInspect([]any{
			"zset", expiry - now, now,
			[]any{"watchlock:size", "-70000", "watchlock:weight:" + token, fmt.Sprint(-weight), token, fmt.Sprint(expiry)},
			[]any{
				fmt.Sprintf("%d 70000 %d - - %s", expiry, weight, token),
				fmt.Sprintf("%d 70000 %d c 1:2:3;window=9,due=%d,quiet=0 %s", expiry, weight, expiry, token),
			}, "", []any{},
		})
		want := protocol.Entry{Stored: token, Weight: weight, TTL: time.Duration(expiry-now) * ms}
		if got := slices.Concat(page.Holders, page.Waiters); err != nil || !reflect.DeepEqual(got, []protocol.Entry{want, want, want}) {
			t.Fatalf("got %+v, %v; want a holder and two waiters like %+v", page, err, want)
		}
	})
}
