// Package batch sends script calls to one Redis deployment. Concurrent calls
// share round trips, and a lone call leaves at once.
//
// A request is never sent again after it may have run unseen: only the caller
// knows what a second run would mean.
package batch

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// A Script is Lua source with its digest.
type Script struct{ source, digest string }

// NewScript prepares source for use in a Call.
func NewScript(source string) *Script {
	return &Script{source, redis.NewScript(source).Hash()}
}

// A Call is what a request asks for, apart from its keys and token. Requests
// with equal Calls may share one run of the script, as
//
//	keys... moreKeys... , token args... "also" moreTokens...
type Call struct {
	Script   *Script
	Args     []string
	Timeout  time.Duration // for each read from the server, and each write
	Replicas int           // how many should acknowledge the call's writes

	Urgent     bool // never wait behind calls that are not
	Alone      bool // the script takes one lock at a time
	FirstKeyOK bool // run with the first key alone while its slot migrates
}

func (c *Call) equal(other *Call) bool {
	return c == other || c.Script == other.Script && slices.Equal(c.Args, other.Args)
}

// A Request is one Call on one lock.
type Request struct {
	*Call
	Keys  []string
	Token string

	// Done is called once, unless the request is withdrawn. It runs on a
	// sending goroutine, never inside Send, and must not block.
	Done func(Result)

	claimed atomic.Bool // by a sending goroutine, or by Withdraw

	// Only the goroutine that is sending the request uses these.
	withSource bool // the server lacks the script
	unmerged   bool // it shared a call that failed
	mayHaveRun bool // part of that call may have taken effect
	partial    bool // it has lost all keys but the first
	redirected bool // a cluster node has passed it on
	asking     bool // to a node that is importing its slot
}

// Withdraw reports whether it stopped the request before it was sent.
func (r *Request) Withdraw() bool { return r.claimed.CompareAndSwap(false, true) }

// Queued reports whether the request has yet to be sent.
func (r *Request) Queued() bool { return !r.claimed.Load() }

// A Result is the outcome of a Request.
type Result struct {
	Reply any // as go-redis decodes it
	Acks  int // how many replicas acknowledged, if the Call asked
	Err   error
	Sent  time.Time // just before the request left its lane; set only with Reply

	// Unseen is set if the script may have run without Reply showing it: it
	// failed part of the way, or its reply was lost.
	Unseen bool
	// Unanswered is set if the request may still be on its way to the server.
	Unanswered bool
	// Partial is set if the script was given the first key alone, as FirstKeyOK allows.
	Partial bool
}
