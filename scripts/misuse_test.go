package scripts_test

import (
	"strings"
	"testing"
)

// snapshot returns everything that the server stores, expiries included.
func (b *bench) snapshot() string {
	b.Helper()
	const dump = `local all = redis.call('KEYS', '*') table.sort(all)
		for i, key in ipairs(all) do all[i] = key .. redis.call('DUMP', key) .. (redis.call('PTTL', key) > 3600000 and '+' or '') end
		return table.concat(all)`
	text, err := b.server.Do(b, "eval", dump, 0).Text()
	b.ok(err)
	return text
}

func TestMisuseGetsTheUsageAndChangesNothing(t *testing.T) {
	b := newBench(t)
	b.replies("acquire.lua held , A "+hour, "1")
	b.replies("acquire.lua s , A "+hour+" size 3", "1")
	b.replies("acquire.lua held q , W "+hour+" wait "+hour, "0")
	before := b.snapshot()

	withTTL := []string{
		"", "job", "job , token", ", token 1000", "job token 1000", "a b c d , token 1000",
		"job , token 0", "job , token -1", "job , token 1.5", "job , token 30s", "job , 1000 token",
		"job , token 99999999999999999", "held , A 7200000 soon", "held , A 7200000 ttl 5", "a b , token 1000 also second third",
	}
	for script, misuses := range map[string][]string{
		"acquire": append([]string{
			"s , B 1000 size 3 weight 0", "s , B 1000 size 3 weight -1", "s , B 1000 size 3 weight 0.5",
			"new , B 1000 size 3 weight 5", "new , B 1000 weight 2", "new , B 1000 size 3 wieght 2",
			"new , B 1000 size -2", "new , B 1000 size 1.5", "new , B 1000 size many", "new , B 1000 size nan",
			"new , B 1000 size inf", "new , B 1000 size", "new , B 1000 size 3 size 4",
			"held q , B 1000 wait 0", "held q , B 1000 wait -5", "held q , B 1000 wait 1000 window 0",
			"held q , B 1000 wait 1000 arrival -1", "new q f , B 1000 floor -1", "new new , B 1000", "new q q , B 1000",
			"s , watchlock:used 1000 size 3", "s , watchlock:weight:A 1000 size 3", "s , watchlock:size 1000 from A",
			"s , A 7200000 size 3 weight 3", "s , A 7200000", "held , A 7200000 size 0", // a holder's token, asking for more
		}, withTTL...),
		"extend": withTTL,
		"release": {
			"", "job", ", token", "job token", "a b c , token", "held held , A",
			"held , A keep", "held , A keep -1", "held , A keep soon", "held , A kep 1000", "held , A B",
		},
		"inspect": {"", "a b c", "job , second", "job , first more"},
	} {
		for _, args := range misuses {
			if out := b.cli(script + ".lua " + args); !strings.HasPrefix(out, "ERR usage: "+script+" key") {
				t.Errorf("%s.lua %s replied %q, want its usage", script, args, out)
			}
			if b.snapshot() != before {
				t.Fatalf("%s.lua %s changed what is stored", script, args)
			}
		}
	}
}

func TestCheckRepliesAsAReleaseWouldAndChangesNothing(t *testing.T) {
	b := newBench(t)
	b.replies("acquire.lua job q , holder "+hour, "1")
	b.replies("acquire.lua job q , waiter "+hour+" wait "+hour, "0")
	before := b.snapshot()
	b.replies("release.lua job q , holder check 1", "1")
	b.replies("release.lua job q , waiter check 1", "0")
	b.equal("what is stored", b.snapshot(), before)
}
