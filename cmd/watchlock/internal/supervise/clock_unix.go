//go:build unix && !netbsd

package supervise

import "golang.org/x/sys/unix"

const monotonicClock = unix.CLOCK_MONOTONIC
