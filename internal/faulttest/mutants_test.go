package faulttest

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/watchlock/watchlock/internal/testredis"
)

// A mutant is the library with one safeguard taken out of one file.
type mutant struct {
	name, file string
	edits      map[string]string // the new text for each old
	want       error
}

var knownMutants = []mutant{
	{"no deadline timer", "hold.go", map[string]string{
		"h.lease.endIfLapsed(time.Now())": "",
	}, errExclusion},
	{"no token check in extend", "scripts/extend.lua", map[string]string{
		"redis.pcall('GET', key) == token":  "type(redis.pcall('GET', key)) == 'string'",
		"if expiry < now then return 0 end": "",
	}, errExclusion},
	{"no token check in release", "scripts/release.lua", map[string]string{
		"owner ~= tokens[i]":         "false",
		"return lock.owner == token": "return lock.owner ~= nil",
	}, errExclusion},
	{"a permit too many", "scripts/acquire.lua", map[string]string{
		"lock.used + weight <= size": "lock.used + weight <= size + 1",
	}, errExclusion},
	{"a coarse fence", "scripts/acquire.lua", map[string]string{
		"last + 1, time[1] * 1000000 + time[2]": "last, time[1] * 1000000",
	}, errFenceOrder},
}

// source returns the path of the file, and its mutated text.
func (m mutant) source(t *testing.T) (path, text string) {
	path, err := filepath.Abs(filepath.Join("..", "..", m.file))
	must(t, err)
	original, err := os.ReadFile(path)
	must(t, err)
	text = string(original)
	for old, replacement := range m.edits {
		if count := strings.Count(text, old); count != 1 {
			t.Fatalf("%s has %q %d times, want once: bring the mutant %q up to date", m.file, old, count, m.name)
		}
		text = strings.Replace(text, old, replacement, 1)
	}
	return path, text
}

// overlay returns a file for go's -overlay flag, which leaves the tree as it is.
func (m mutant) overlay(t *testing.T) string {
	path, text := m.source(t)
	dir := t.TempDir()
	mutated, overlay := filepath.Join(dir, filepath.Base(path)), filepath.Join(dir, "overlay.json")
	must(t, os.WriteFile(mutated, []byte(text), 0o600))
	replacements, err := json.Marshal(map[string]map[string]string{"Replace": {path: mutated}})
	must(t, err)
	must(t, os.WriteFile(overlay, replacements, 0o600))
	return overlay
}

func TestEveryMutantStillFitsTheSource(t *testing.T) {
	for _, m := range knownMutants {
		m.source(t)
	}
}

func TestTheFaultTestCatchesEveryMutant(t *testing.T) {
	if !*mutants {
		t.Skip("needs -fault.mutants")
	}
	testredis.Require(t)
	for _, m := range knownMutants {
		t.Run(m.name, func(t *testing.T) {
			t.Parallel()
			output, err := exec.Command("go", "test", "-overlay", m.overlay(t), "-count=1", "-timeout=3m",
				"-run=UnderFaults/single", ".", fmt.Sprint("-fault.seed=", *seed)).CombinedOutput()
			_, verdict, caught := strings.Cut(string(output), m.want.Error())
			if err == nil || !caught {
				t.Fatalf("with seed %d, the fault test did not say that %v:\n%s", *seed, m.want, output)
			}
			t.Log(m.want.Error() + verdict)
		})
	}
}
