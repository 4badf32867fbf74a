package batch

import (
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/tasks"
)

const (
	// worthMerging is the least number of requests in a batch that starts a probe.
	worthMerging = 8

	probeKeys      = 128
	probeKeyTTL    = 5 * time.Second
	maxProbePrefix = 256

	firstProbePause = time.Second
	maxProbePause   = 10 * time.Minute
)

// A probe finds out whether one script call may name the keys of many locks.
//
// A sharding proxy sends a call to the shard of its first key. The other locks
// would be stored where nobody else looks for them, and so have two holders. A
// proxy looks like a server, so calls are merged only after a proof.
type probe struct {
	client *redis.Client // nil if calls are never merged
	tasks  *tasks.Group
	passed atomic.Bool

	mu        sync.Mutex
	running   bool
	notBefore time.Time
	pause     time.Duration
}

// allowsMerging reports whether batch may be merged. If not, and merging would
// have paid, it starts a probe for the sake of later batches.
func (p *probe) allowsMerging(batch []*Request) bool {
	if passed := p.passed.Load(); passed || p.client == nil || len(batch) < worthMerging {
		return passed
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.running || time.Now().Before(p.notBefore) {
		return false
	}
	var keys []string
	for _, r := range batch {
		if r.mergeable() {
			keys = append(keys, r.Keys[0])
		}
	}
	if len(keys) >= worthMerging {
		p.running = true
		p.tasks.Go(func() { p.run(keys) })
	}
	return false
}

func (p *probe) run(lockKeys []string) {
	p.passed.Store(oneKeyspace(p.client, lockKeys))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pause = min(max(2*p.pause, firstProbePause), maxProbePause)
	p.running, p.notBefore = false, time.Now().Add(p.pause)
}

// oneKeyspace reports whether a script finds all of many keys that were set one by one.
func oneKeyspace(client *redis.Client, lockKeys []string) bool {
	ctx, cancel := context.WithTimeout(context.Background(), connectTimeout)
	defer cancel()
	names := make([]string, probeKeys)
	deleteAll := []any{"eval", "return redis.call('DEL', unpack(KEYS))", len(names)}
	for i := range names {
		// The start of a lock's key keeps the name within the user's ACL. A hash
		// tag would put all of the names on one shard.
		prefix, _, _ := strings.Cut(lockKeys[i%len(lockKeys)], "{")
		names[i] = prefix[:min(len(prefix), maxProbePrefix)] + ":watchlock:probe:" + rand.Text()
		deleteAll = append(deleteAll, names[i])
	}

	// twemproxy and Envoy refuse a script with no key, and a cluster node refuses
	// one with keys in many slots. Asking that first leaves no keys on them.
	pipe := client.WithTimeout(connectTimeout).Pipeline()
	queue(ctx, pipe, "eval", "return 1", 0)
	queue(ctx, pipe, deleteAll...)
	if _, err := pipe.Exec(ctx); err != nil {
		return false
	}
	for _, name := range names {
		queue(ctx, pipe, "set", name, "", "px", probeKeyTTL.Milliseconds())
	}
	deleted := queue(ctx, pipe, deleteAll...)
	_, err := pipe.Exec(ctx)
	return err == nil && deleted.Val() == int64(len(names))
}
