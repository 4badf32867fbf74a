package watchlock

import (
	"io"

	"github.com/watchlock/watchlock/internal/testhook"
)

func init() {
	testhook.LoseLease = func(manager io.Closer, token string) {
		for _, lease := range manager.(*Manager).watchdog.leases() {
			if lease.token == token {
				lease.end(errTaken)
			}
		}
	}
}
