package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

var errNoSlots = errors.New("no node of the cluster serves any slot")

// serverInfo holds the fields of INFO, and the settings that only CONFIG shows.
type serverInfo map[string]string

// checkSettings relies on INFO, since many providers forbid CONFIG.
func (e *exam) checkSettings(ctx context.Context) []finding {
	text, err := e.node.Info(ctx).Result()
	if err != nil {
		return []finding{{"settings", unknown, advise(err, "allow INFO to have version, eviction, persistence and replicas checked")}}
	}
	e.info = serverInfo{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		e.info[name] = value
	}
	e.info["appendfsync"] = e.node.ConfigGet(ctx, "appendfsync").Val()["appendfsync"] // empty if forbidden

	findings := []finding{e.info.judgeVersion(), e.info.judgeEviction(), e.info.judgePersistence(), e.info.judgeReplicas(e.endpoint.topology)}
	if e.info["cluster_enabled"] == "1" && e.endpoint.topology != cluster {
		findings = append(findings, finding{"cluster", fail, "this is a cluster node; begin the URL with redis+cluster://"})
	}
	return findings
}

func (info serverInfo) judgeVersion() finding {
	const check = "version"
	if version := info["valkey_version"]; version != "" {
		return finding{check, pass, "Valkey " + version}
	}
	version := info["redis_version"]
	var major, minor int
	if _, err := fmt.Sscanf(version, "%d.%d", &major, &minor); err != nil {
		return finding{check, unknown, "INFO does not say; locks need Redis 6.2 or later, or Valkey"}
	}
	if slices.Compare([]int{major, minor}, []int{6, 2}) < 0 {
		return finding{check, fail, "Redis " + version + " is too old; upgrade to 6.2 or later, or to Valkey"}
	}
	return finding{check, pass, "Redis " + version}
}

func (info serverInfo) judgeEviction() finding {
	const check = "eviction"
	switch policy := info["maxmemory_policy"]; {
	case policy == "":
		return finding{check, unknown, "INFO does not say; make sure that maxmemory-policy is noeviction"}
	case policy == "noeviction":
		return finding{check, pass, policy}
	case info["maxmemory"] == "0":
		return finding{check, warn, policy + " can evict a held lock once maxmemory is set; set maxmemory-policy noeviction"}
	default:
		return finding{check, fail, policy + " can evict a held lock; set maxmemory-policy noeviction, or give locks their own server"}
	}
}

func (info serverInfo) judgePersistence() finding {
	const check, remedy = "persistence", ", or keep a restarted server away for one TTL"
	switch aof, fsync := info["aof_enabled"], info["appendfsync"]; {
	case aof == "":
		return finding{check, unknown, "INFO does not say; make sure of appendonly yes and appendfsync always" + remedy}
	case aof == "0":
		return finding{check, warn, "a restart forgets held locks; set appendonly yes and appendfsync always" + remedy}
	case fsync == "":
		return finding{check, unknown, "appendonly yes, but CONFIG is not available; make sure of appendfsync always" + remedy}
	case fsync != "always":
		return finding{check, warn, "with appendfsync " + fsync + " a crash can forget the newest locks; set appendfsync always" + remedy}
	}
	return finding{check, pass, "appendonly yes, appendfsync always"}
}

func (info serverInfo) judgeReplicas(t topology) finding {
	const check = "replicas"
	switch replicas := info["connected_slaves"]; {
	case info["role"] == "slave":
		return finding{check, fail, "this server is a replica; name its primary, " + info["master_host"] + ":" + info["master_port"]}
	case replicas == "":
		return finding{check, unknown, "INFO does not say; a failover to a replica can lose a held lock"}
	case replicas != "0":
		return finding{check, warn, replicas + " connected, and a failover can lose a held lock; fence your writes, or use WithReplicas or a quorum"}
	case t == sentinel:
		return finding{check, warn, "none, so Sentinel cannot fail over; add a replica"}
	}
	return finding{check, pass, "none, so no failover can lose a lock"}
}

// slowestRoundTrip leaves out the first, which also connects.
func slowestRoundTrip(ctx context.Context, node redis.UniversalClient) (slowest time.Duration, err error) {
	for i := range 6 {
		began := time.Now()
		// Locks do not need the right to PING, and a refusal is a round trip too.
		if err := node.Ping(ctx).Err(); err != nil && !redis.IsPermissionError(err) {
			return 0, err
		}
		if i > 0 {
			slowest = max(slowest, time.Since(began))
		}
	}
	return slowest, nil
}

// judgeLatency compares a round trip with the library's rhythm: it renews every
// third of the TTL, and sends again after a tenth.
func judgeLatency(slowest, ttl time.Duration) finding {
	f := finding{"latency", pass, fmt.Sprintf("round trips take up to %v, against a TTL of %v", slowest.Round(time.Microsecond), ttl)}
	if slowest <= ttl/10 {
		return f
	}
	if f.verdict = warn; slowest > ttl/3 {
		f.verdict = fail
	}
	f.detail += fmt.Sprintf("; raise the TTL above %v, or move closer to the server", (10 * slowest).Round(time.Millisecond))
	return f
}

// judgeQuorum takes the servers' run IDs, which are empty where unknown.
func judgeQuorum(size int, runIDs []string) finding {
	const check = "servers"
	for i, id := range runIDs {
		if id != "" && slices.Contains(runIDs[:i], id) {
			return finding{check, fail, "two URLs lead to the same server; name independent ones"}
		}
	}
	if size%2 == 0 {
		return finding{check, warn, fmt.Sprintf("%d survive no more failures than %d; use three or five", size, size-1)}
	}
	return finding{check, pass, fmt.Sprintf("%d, of which %d may fail", size, size/2)}
}
