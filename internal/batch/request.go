// Package batch sends script calls to one Redis deployment. Concurrent calls
// share round trips, and a lone call leaves at once.
//
// A request that got no answer is never sent again, unless it is urgent: only
// the caller knows what a second run would mean.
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

	// An Urgent call never waits behind those that are not. When it is overdue it
	// is sent on a second connection too, so it must be idempotent, and reply 1
	// when it succeeds.
	Urgent bool

	Alone      bool // the script takes one lock at a time
	FirstKeyOK bool // run with the first key alone while its slot migrates, or if an ACL refuses the others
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

	claimed  atomic.Bool // by a sending goroutine, or by Withdraw
	finished atomic.Bool // by the first result, which a hedge may race for

	// Only the goroutine that has taken the request from a lane uses these.
	withSource bool // the server lacks the script
	unmerged   bool // it shared a call that failed
	mayHaveRun bool // part of that call may have taken effect
	partial    bool // only its first key is sent
	redirects  int  // how often cluster nodes have passed it on
	handedOn   bool // to a lane, by a caller that had claimed it
	hedged     bool // it is a copy, on a connection of its own
	asking     bool // to a node that is importing its slot
}

// claim reports whether the caller may send the request. It races with Withdraw,
// and whichever comes first wins. One that was passed on has been claimed already.
func (r *Request) claim() bool {
	return r.redirects > 0 || r.handedOn || r.claimed.CompareAndSwap(false, true)
}

func (r *Request) keys() []string {
	if r.partial {
		return r.Keys[:1]
	}
	return r.Keys
}

// finish reports result, with what the request's earlier sends add to it.
func (r *Request) finish(result Result) {
	result.Unseen, result.Partial = result.Unseen || r.mayHaveRun, r.partial
	r.report(result)
}

// report passes on the first result, and drops any other.
func (r *Request) report(result Result) {
	if r.finished.CompareAndSwap(false, true) {
		r.Done(result)
	}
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
