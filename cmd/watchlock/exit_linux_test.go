package main

import "testing"

func TestOutputThatCannotBeWrittenIsAnError(t *testing.T) {
	r := newRig(t)
	for _, args := range []string{"list", "completion bash"} {
		r.launch(r.command("sh", "-c", `"$WL" `+args+` >/dev/full`)).exits(exitIO, "no space left")
	}
}
