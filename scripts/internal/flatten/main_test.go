package main

import (
	"bytes"
	"io/fs"
	"os"
	"testing"
)

func TestCommittedScriptsMatchTheirSources(t *testing.T) {
	scripts, err := flattenAll(os.DirFS("../../src"))
	if err != nil {
		t.Fatal(err)
	}
	committed := os.DirFS("../..")
	names, _ := fs.Glob(committed, "*.lua")
	if len(names) == 0 || len(names) != len(scripts) {
		t.Errorf("there are %d sources for the scripts %q", len(scripts), names)
	}
	for _, name := range names {
		if text, err := fs.ReadFile(committed, name); err != nil || !bytes.Equal(text, scripts[name]) {
			t.Errorf("scripts/%s is stale: edit scripts/src, and run go generate ./scripts (error: %v)", name, err)
		}
	}
}
