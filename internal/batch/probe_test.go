package batch

import (
	"strings"
	"testing"
	"time"
)

func keyless(c received) bool { return c.is("eval") && len(c.keys()) == 0 }
func sets(c received) bool    { return c.is("set") }

// burst sends enough requests together to start a probe, and lets that end.
func (f *fake) burst(prefix string) {
	f.together(plain, numbered(prefix, worthMerging)...)
	time.Sleep(10 * latency)
}

func TestCallsAreMergedOnlyAfterAProbe(t *testing.T) {
	inBubble(t, func(f *fake) {
		f.connect()
		f.together(plain, numbered("key", worthMerging-1)...)
		f.together(&Call{Script: script, Timeout: timeout, Alone: true}, numbered("key", worthMerging)...)
		f.check(len(f.seen(keyless)) == 0, "a batch that is not worth merging started a probe")
		f.burst("key")
		f.check(len(f.seen(merged)) == 0, "a call was merged before the probe")
		f.burst("key")
		f.check(len(f.seen(merged)) == 1 && len(f.seen(keyless)) == 1, "%d merged calls and %d probes", len(f.seen(merged)), len(f.seen(keyless)))
	})
}

func TestProbeKeysKeepThePrefixButNoHashTag(t *testing.T) {
	for _, key := range []string{"locks:{tag}", "locks:" + strings.Repeat("long", 1000)} {
		inBubble(t, func(f *fake) {
			f.connect()
			f.burst(key)
			f.check(len(f.seen(sets)) == probeKeys, "%d keys were set", len(f.seen(sets)))
			for _, c := range f.seen(sets) {
				name := c.args[1]
				f.check(strings.HasPrefix(name, "locks:") && !strings.Contains(name, "{") && len(name) < 2*maxProbePrefix && c.args[3] == "px", "sent %q", c.args)
			}
		})
	}
}

func TestAFailedProbeLeavesMergingOffAndIsRepeatedEverMoreRarely(t *testing.T) {
	for name, spoil := range map[string]func(*fake){
		"no keyless scripts": func(f *fake) { f.when(keyless, refusal("invalid request")) },
		"full":               func(f *fake) { f.when(sets, refusal("OOM full")) },
		"one key elsewhere": func(f *fake) {
			f.when(func(c received) bool { return c.is("eval") && len(c.keys()) == probeKeys }, ":127\r\n")
		},
	} {
		inBubble(t, func(f *fake) {
			f.connect()
			spoil(f)
			for range 20 {
				f.burst("key")
				time.Sleep(firstProbePause)
			}
			probes := len(f.seen(keyless))
			f.check(len(f.seen(merged)) == 0 && probes == 5, "%s: %d merged calls and %d probes", name, len(f.seen(merged)), probes)

			f.answer(func(received) bool { return true }, healthy)
			time.Sleep(maxProbePause)
			f.burst("key")
			f.burst("key")
			f.check(len(f.seen(merged)) == 1, "%s: merging never began", name)
		})
	}
}
