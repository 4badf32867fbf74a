package claim

import (
	"time"

	"github.com/watchlock/watchlock/internal/batch"
	"github.com/watchlock/watchlock/internal/limits"
	"github.com/watchlock/watchlock/internal/protocol"
	"github.com/watchlock/watchlock/scripts"
)

var (
	acquireScript = batch.NewScript(scripts.Acquire)
	extendScript  = batch.NewScript(scripts.Extend)
	releaseScript = batch.NewScript(scripts.Release)
)

// Terms are what the claims of locks with the same servers and options have in common. They never change.
type Terms struct {
	servers  *Servers
	ttl      time.Duration
	lifetime time.Duration // the longest that one request can leave a token on a server
	timeout  time.Duration // for one request
	replicas int
	quorum   bool // then nobody waits in the queue, so every request can do without it

	// The usual calls are made once, which also makes them quick to merge.
	acquire, extend, release *batch.Call
}

// NewTerms returns the terms of locks on servers with the given options.
func NewTerms(servers *Servers, ttl, minHold time.Duration, replicas int, quorum bool) *Terms {
	t := &Terms{servers: servers, ttl: ttl, lifetime: max(ttl, minHold), timeout: limits.RequestTimeout(ttl), replicas: replicas, quorum: quorum}
	t.acquire, t.release = t.acquireCall(protocol.Acquire{TTL: ttl}), t.releaseCall(protocol.Release{})
	t.extend = &batch.Call{
		Script: extendScript, Args: protocol.Extend{TTL: ttl}.Args(),
		Timeout: t.timeout, Replicas: replicas, Urgent: true, FirstKeyOK: true,
	}
	return t
}

func (t *Terms) acquireCall(args protocol.Acquire) *batch.Call {
	if t.acquire != nil && args == (protocol.Acquire{TTL: t.ttl}) {
		return t.acquire
	}
	return &batch.Call{
		Script: acquireScript, Args: args.Args(), Timeout: t.timeout, Replicas: t.replicas,
		Alone: args.Wait != nil, FirstKeyOK: t.quorum,
	}
}

func (t *Terms) releaseCall(args protocol.Release) *batch.Call {
	if t.release != nil && args == (protocol.Release{}) {
		return t.release
	}
	return &batch.Call{Script: releaseScript, Args: args.Args(), Timeout: t.timeout, FirstKeyOK: true}
}
