package watchlock

import (
	"io"

	"github.com/watchlock/watchlock/internal/testhook"
)

func init() {
	testhook.LoseLease = func(manager io.Closer, token string) {
		for _, live := range manager.(*Manager).watchdog.live() {
			if h := live.hold; h.lease.token == token {
				h.lease.end(errTaken)
			}
		}
	}
}
