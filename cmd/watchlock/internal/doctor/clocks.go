package doctor

import (
	"context"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/cmd/watchlock/internal/endpoint"
)

// A key's expiry is replicated as a date. A replica whose clock is ahead therefore
// frees each lock early by that much once it is promoted, and only the grace lies
// between that and a second holder.

// checkClocks returns a finding for each replica.
func (e *exam) checkClocks(ctx context.Context, grace time.Duration) []Finding {
	addrs := e.replicas(ctx)
	findings := make([]Finding, len(addrs))
	var running sync.WaitGroup
	for i, addr := range addrs {
		running.Go(func() { findings[i] = e.checkClock(ctx, addr, grace) })
	}
	running.Wait()
	return findings
}

func (e *exam) checkClock(ctx context.Context, addr string, grace time.Duration) Finding {
	const check, remedy = "clock", "make sure by other means that the two clocks agree"
	replica := e.endpoint.NewNodeClient(addr)
	defer replica.Close()
	epoch := time.Now()
	ours, err := readClock(ctx, e.node, epoch)
	if err != nil {
		return Finding{check, Unknown, "the primary's clock cannot be compared with that of replica " + addr + ": " + advise(err, remedy)}
	}
	theirs, err := readClock(ctx, replica, epoch)
	if err != nil {
		return Finding{check, Unknown, "replica " + addr + " cannot be reached, or will not tell the time: " + advise(err, remedy)}
	}
	return judgeSkew(addr, theirs.offset-ours.offset, theirs.doubt+ours.doubt, grace)
}

// A clockReading says how far a server's clock is ahead of ours, give or take doubt.
type clockReading struct{ offset, doubt time.Duration }

// readClock keeps the quickest of a few round trips. The server has read its
// clock somewhere within each, so the middle is wrong by at most half of it. Our
// own clock counts on from epoch monotonically, so its errors cancel out.
func readClock(ctx context.Context, server redis.UniversalClient, epoch time.Time) (best clockReading, err error) {
	for i := range 5 {
		sent := time.Since(epoch)
		theirs, err := server.Time(ctx).Result()
		if err != nil {
			return clockReading{}, err
		}
		if half := (time.Since(epoch) - sent) / 2; i == 0 || half < best.doubt {
			best = clockReading{theirs.Sub(epoch) - sent - half, half}
		}
	}
	return best, nil
}

func judgeSkew(addr string, skew, doubt, grace time.Duration) Finding {
	const remedy = "; synchronise the servers' clocks"
	direction := "ahead"
	if skew < 0 {
		direction = "behind"
	}
	f := Finding{"clock", Pass, fmt.Sprintf("replica %s is %v %s, give or take %v, against a grace of %v",
		addr, skew.Abs().Round(time.Microsecond), direction, doubt.Round(time.Microsecond), grace)}
	switch {
	case skew-doubt >= grace:
		f.Verdict, f.Detail = Fail, f.Detail+"; its promotion would let a second holder in"+remedy
	case skew-doubt > grace/2:
		f.Verdict, f.Detail = Warn, f.Detail+"; its promotion would leave a holder little time to stop"+remedy
	case -skew-doubt > grace/2:
		f.Verdict, f.Detail = Warn, f.Detail+"; its promotion would leave the other server that far ahead, and fences could fall"+remedy
	case skew.Abs()+doubt >= grace:
		f.Verdict, f.Detail = Unknown, f.Detail+"; the round trips are too slow to tell, so run doctor closer to the servers"
	}
	return f
}

// replicas returns the addresses of the primary's replicas. Those who would
// promote one are asked first, since INFO leaves out any that is disconnected.
func (e *exam) replicas(ctx context.Context) []string {
	var addrs []string
	switch e.endpoint.Topology {
	case endpoint.Cluster:
		addrs = clusterReplicas(e.node.ClusterNodes(ctx).Val())
	case endpoint.Sentinel:
		addrs = e.endpoint.SentinelReplicas(ctx)
	}
	if len(addrs) == 0 {
		addrs = e.info.connectedReplicas()
	}
	slices.Sort(addrs)
	return addrs
}

var replicaField = regexp.MustCompile(`^ip=([^,]+),port=(\d+),`)

func (info serverInfo) connectedReplicas() (addrs []string) {
	for value := range maps.Values(info) {
		if match := replicaField.FindStringSubmatch(value); match != nil {
			addrs = append(addrs, net.JoinHostPort(match[1], match[2]))
		}
	}
	return addrs
}

// clusterNode matches the ID, host, port, flags and primary in a line of CLUSTER NODES.
var clusterNode = regexp.MustCompile(`(?m)^(\S+) ([^ @]*):(\d+)@\S* (\S+) (\S+) `)

// clusterReplicas returns the replicas of the node that gave this reply.
func clusterReplicas(reply string) (addrs []string) {
	nodes := clusterNode.FindAllStringSubmatch(reply, -1)
	self := slices.IndexFunc(nodes, func(node []string) bool { return strings.Contains(node[4], "myself") })
	for _, node := range nodes {
		if self >= 0 && node[5] == nodes[self][1] && node[2] != "" { // one without a host has left for good
			addrs = append(addrs, net.JoinHostPort(node[2], node[3]))
		}
	}
	return addrs
}
