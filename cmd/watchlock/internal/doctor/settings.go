package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"
)

var errNoSlots = errors.New("no node of the cluster serves any slot")

// serverInfo holds the fields of INFO, and the settings that only CONFIG shows.
type serverInfo map[string]string

// checkSettings relies on INFO, since many providers forbid CONFIG.
func (e *exam) checkSettings(ctx context.Context, locksWork bool) []Finding {
	text, err := e.node.Info(ctx).Result()
	if err != nil {
		return []Finding{{"settings", Unknown, advise(err, "allow INFO to have version, eviction, persistence and replicas checked")}}
	}
	e.info = serverInfo{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		e.info[name] = value
	}
	e.info["appendfsync"] = e.node.ConfigGet(ctx, "appendfsync").Val()["appendfsync"] // empty if forbidden

	findings := []Finding{e.info.judgeVersion(locksWork), e.info.judgeEviction(), e.info.judgePersistence(), e.info.judgeReplicas(e.endpoint.Topology)}
	if e.info["cluster_enabled"] == "1" && e.endpoint.Topology != endpoint.Cluster {
		findings = append(findings, Finding{"cluster", Fail, "this is a cluster node; begin the URL with redis+cluster://"})
	}
	return findings
}

// judgeVersion believes a lock that has worked over the number, which other
// servers that speak the protocol make up.
func (info serverInfo) judgeVersion(locksWork bool) Finding {
	const check = "version"
	if version := info["valkey_version"]; version != "" {
		return Finding{check, Pass, "Valkey " + version}
	}
	if version := info["kvrocks_version"]; version != "" && locksWork {
		return Finding{check, Pass, "Kvrocks " + version}
	}
	version := info["redis_version"]
	var major, minor int
	if _, err := fmt.Sscanf(version, "%d.%d", &major, &minor); err != nil {
		return Finding{check, Unknown, "INFO does not say; locks need Redis 6.2 or later, or Valkey"}
	}
	switch old := slices.Compare([]int{major, minor}, []int{6, 2}) < 0; {
	case old && locksWork:
		return Finding{check, Pass, "it calls itself Redis " + version + ", but has all that locks need"}
	case old:
		return Finding{check, Fail, "Redis " + version + " is too old; upgrade to 6.2 or later, or to Valkey"}
	}
	return Finding{check, Pass, "Redis " + version}
}

func (info serverInfo) judgeEviction() Finding {
	const check = "eviction"
	switch policy := info["maxmemory_policy"]; {
	case policy == "":
		return Finding{check, Unknown, "INFO does not say; make sure that maxmemory-policy is noeviction"}
	case policy == "noeviction":
		return Finding{check, Pass, policy}
	case info["maxmemory"] == "0":
		return Finding{check, Warn, policy + " can evict a held lock once maxmemory is set; set maxmemory-policy noeviction"}
	default:
		return Finding{check, Fail, policy + " can evict a held lock; set maxmemory-policy noeviction, or give locks their own server"}
	}
}

func (info serverInfo) judgePersistence() Finding {
	const check, remedy = "persistence", ", or keep a restarted server away for one TTL"
	switch aof, fsync := info["aof_enabled"], info["appendfsync"]; {
	case aof == "":
		return Finding{check, Unknown, "INFO does not say; make sure of appendonly yes and appendfsync always" + remedy}
	case aof == "0":
		return Finding{check, Warn, "a restart forgets held locks; set appendonly yes and appendfsync always" + remedy}
	case fsync == "":
		return Finding{check, Unknown, "appendonly yes, but CONFIG is not available; make sure of appendfsync always" + remedy}
	case fsync != "always":
		return Finding{check, Warn, "with appendfsync " + fsync + " a crash can forget the newest locks; set appendfsync always" + remedy}
	}
	return Finding{check, Pass, "appendonly yes, appendfsync always"}
}

func (info serverInfo) judgeReplicas(t endpoint.Topology) Finding {
	const check = "replicas"
	switch replicas := info["connected_slaves"]; {
	case info["role"] == "slave":
		return Finding{check, Fail, "this server is a replica; name its primary, " + info["master_host"] + ":" + info["master_port"]}
	case replicas == "":
		return Finding{check, Unknown, "INFO does not say; a failover to a replica can lose a held lock"}
	case replicas != "0":
		return Finding{check, Warn, replicas + " connected, and a failover can lose a held lock; fence your writes, or use WithReplicas or a quorum"}
	case t == endpoint.Sentinel:
		return Finding{check, Warn, "none, so Sentinel cannot fail over; add a replica"}
	}
	return Finding{check, Pass, "none, so no failover can lose a lock"}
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
func judgeLatency(slowest, ttl time.Duration) Finding {
	f := Finding{"latency", Pass, fmt.Sprintf("round trips take up to %v, against a TTL of %v", slowest.Round(time.Microsecond), ttl)}
	if slowest <= ttl/10 {
		return f
	}
	if f.Verdict = Warn; slowest > ttl/3 {
		f.Verdict = Fail
	}
	f.Detail += fmt.Sprintf("; raise the TTL above %v, or move closer to the server", (10 * slowest).Round(time.Millisecond))
	return f
}

// judgeQuorum takes the servers' run IDs, which are empty where unknown.
func judgeQuorum(size int, runIDs []string) Finding {
	const check = "servers"
	for i, id := range runIDs {
		if id != "" && slices.Contains(runIDs[:i], id) {
			return Finding{check, Fail, "two URLs lead to the same server; name independent ones"}
		}
	}
	if size%2 == 0 {
		return Finding{check, Warn, fmt.Sprintf("%d survive no more failures than %d; use three or five", size, size-1)}
	}
	return Finding{check, Pass, fmt.Sprintf("%d, of which %d may fail", size, size/2)}
}
