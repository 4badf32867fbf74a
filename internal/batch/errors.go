package batch

import (
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// ErrNoAnswer reports that the server did not answer in time.
var ErrNoAnswer = errors.New("no answer from Redis")

// passing lists the replies of a server that will serve again by itself, or
// that another will soon replace.
var passing = []string{
	"LOADING ", "BUSY ", "READONLY ", "MASTERDOWN ", "NOREPLICAS ", "UNBLOCKED ",
	"CLUSTERDOWN ", "TRYAGAIN ", "MOVED ", "ASK ",
	"max number of clients", "non local key", "cluster is down",
	"WAIT cannot be used with replica", // a demoted primary, after a script that wrote nothing
}

// Permanent reports whether trying again would only meet err again, as with a
// wrong password, an ACL refusal or a server out of memory.
func Permanent(err error) bool {
	if errors.Is(err, redis.ErrClosed) {
		return true
	}
	return fromServer(err) && !slices.ContainsFunc(passing, func(reply string) bool {
		// Redis 6.2 wraps the errors that a script meets in text of its own.
		return redis.HasErrorPrefix(err, reply) || raisedInScript(err) && strings.Contains(err.Error(), reply)
	})
}

func fromServer(err error) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok
}

// raisedInScript reports whether a script began to run before it met err.
func raisedInScript(err error) bool {
	return fromServer(err) && strings.Contains(err.Error(), "user_script")
}

// unanswered reports whether a request that failed with err may have left.
func unanswered(err error) bool {
	if err == nil || fromServer(err) {
		return false
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" {
		return false
	}
	return !errors.Is(err, redis.ErrClosed) && !errors.Is(err, redis.ErrPoolTimeout) &&
		!errors.Is(err, redis.ErrPoolExhausted)
}
