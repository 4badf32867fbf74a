//go:build !unix

// Command fencing shows a store refusing the write of a holder that was paused.
// It runs only on Unix.
package main

import "log"

func main() {
	log.SetFlags(0)
	log.Fatal("this example pauses a process with SIGSTOP, which only Unix has")
}
