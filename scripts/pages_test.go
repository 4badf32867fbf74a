package scripts_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/scripts"
)

// A page is the part of inspect.lua's reply that lists tokens.
type page struct {
	holders, waiters []string
	next             string
}

func (b *bench) page(args ...any) (p page) {
	b.Helper()
	reply, err := b.redis.Eval(b.ctx, scripts.Inspect, []string{"job", "q"}, args...).Slice()
	b.ok(err)
	for pair := range slices.Chunk(reply[3].([]any), 2) {
		if member := pair[0].(string); !strings.HasPrefix(member, "watchlock:") {
			p.holders = append(p.holders, member)
		}
	}
	for _, place := range reply[4].([]any) {
		p.waiters = append(p.waiters, strings.Fields(place.(string))[5])
	}
	if len(args) > 0 {
		p.next = reply[5].(string)
	}
	return p
}

// pagesFrom returns all that is on the given page and those after it.
func (b *bench) pagesFrom(next string) (all page) {
	b.Helper()
	for pages := 0; next != ""; pages++ {
		p := b.page(next)
		if len(p.holders) > 1000 || len(p.waiters) > 1000 || pages > 10 {
			b.Fatalf("page %d has %d holders and %d waiters", pages, len(p.holders), len(p.waiters))
		}
		all.holders, all.waiters, next = append(all.holders, p.holders...), append(all.waiters, p.waiters...), p.next
	}
	return all
}

// crowd stores readers, of whom every tied share an expiry, and waiters. It returns them in order.
func (b *bench) crowd(readers, tied, waiters int) (all page) {
	expiry := b.now().Add(time.Hour).UnixMilli()
	pipe := b.redis.Pipeline()
	pipe.Do(b.ctx, "zadd", "job", 0, "watchlock:size", -readers, "watchlock:used")
	for i := range readers {
		all.holders = append(all.holders, fmt.Sprintf("r%04d", i))
		pipe.Do(b.ctx, "zadd", "job", expiry+int64(i/tied), all.holders[i])
	}
	for i := range waiters {
		all.waiters = append(all.waiters, fmt.Sprint("w", i))
		arrival := expiry*1000 + int64(i) // too many digits for Lua's own conversion
		pipe.Do(b.ctx, "zadd", "q", arrival, fmt.Sprint(expiry, " -1 1 - - ", all.waiters[i]), -arrival, "?"+all.waiters[i])
	}
	_, err := pipe.Exec(b.ctx)
	b.ok(err)
	return all
}

func (b *bench) lists(got, want page) {
	b.Helper()
	if !slices.Equal(got.holders, want.holders) || !slices.Equal(got.waiters, want.waiters) {
		b.Fatalf("got %d holders and %d waiters, want each of %d and %d once and in order",
			len(got.holders), len(got.waiters), len(want.holders), len(want.waiters))
	}
}

func TestPagesListEveryHolderAndWaiterOnceAndChangeNothing(t *testing.T) {
	b := newBench(t)
	for _, c := range []struct{ readers, tied, waiters int }{
		{1, 1, 0}, {1000, 1, 1000}, {2001, 1, 3}, {3, 1, 2001}, {2500, 2500, 1001}, {2500, 7, 0},
	} {
		b.server.Do(t, "flushall")
		want := b.crowd(c.readers, c.tied, c.waiters)
		before := b.snapshot()
		b.lists(b.pagesFrom("first"), want)
		b.lists(b.page(), want) // with no page, as earlier releases ask
		b.equal("whether anything changed", b.snapshot() != before, false)
	}
}

func TestPagesPassOverLapsedHolders(t *testing.T) {
	b := newBench(t)
	want := b.crowd(1500, 1, 0)
	for _, lapsed := range want.holders[:1200] {
		b.redis.ZAdd(b.ctx, "job", redis.Z{Member: lapsed, Score: 1})
	}
	first := b.page("first")
	b.lists(first, page{holders: want.holders[1200:]})
	b.equal("the next page", first.next, "")
}

func TestPagesMissNobodyWhenOthersRenewOrLeaveInBetween(t *testing.T) {
	for name, tied := range map[string]int{"distinct expiries": 1, "equal expiries": 7} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t)
			want := b.crowd(1500, tied, 1500)
			first := b.page("first")
			b.replies("extend.lua job , r0999 7200000", "1")
			b.replies("release.lua job q , r0998", "1")
			b.replies("release.lua job q , w5", "0")
			rest := b.pagesFrom(first.next)
			b.lists(page{holders: slices.Compact(slices.Sorted(slices.Values(append(first.holders, rest.holders...)))),
				waiters: append(first.waiters, rest.waiters...)}, want)
		})
	}
}

// Otherwise a semaphore's holder and its successor would be listed together.
func TestPagesThatOnlyTheWaitersNeedAddNoHolder(t *testing.T) {
	b := newBench(t)
	want := b.crowd(1, 1, 1001)
	first := b.page("first")
	b.redis.ZAdd(b.ctx, "job", redis.Z{Member: "successor", Score: float64(b.now().Add(2 * time.Hour).UnixMilli())})
	b.lists(b.pagesFrom(first.next), page{waiters: want.waiters[1000:]})
}
