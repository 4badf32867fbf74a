package watchlock

import (
	"fmt"
	"strconv"
	"time"

	"github.com/watchlock/watchlock/internal/batch"
	"github.com/watchlock/watchlock/scripts"
)

// This file is the Go side of the scripts' arguments and replies.

var (
	acquireScript = batch.NewScript(scripts.Acquire)
	extendScript  = batch.NewScript(scripts.Extend)
	releaseScript = batch.NewScript(scripts.Release)
	inspectScript = batch.NewScript(scripts.Inspect)
)

// keepExpiry is the TTL for a swap that is to leave the expiry as it is, since a
// swap never shortens a hold.
const keepExpiry = time.Millisecond

// milliseconds rounds up, so that Redis never keeps a key for less than we count on.
func milliseconds(d time.Duration) string {
	return strconv.FormatInt(int64((d+time.Millisecond-1)/time.Millisecond), 10)
}

func (s *settings) acquireCall(ttl time.Duration, options ...string) *batch.Call {
	return &batch.Call{
		Script: acquireScript, Args: append([]string{milliseconds(ttl)}, options...),
		Timeout: s.requestTimeout(), Replicas: s.replicas,
	}
}

func (s *settings) extendCall() *batch.Call {
	return &batch.Call{
		Script: extendScript, Args: []string{milliseconds(s.ttl)},
		Timeout: s.requestTimeout(), Replicas: s.replicas, Urgent: true,
	}
}

func (s *settings) releaseCall(options ...string) *batch.Call {
	return &batch.Call{Script: releaseScript, Args: options, Timeout: s.requestTimeout(), FirstKeyOK: true}
}

func (s *settings) inspectCall() *batch.Call {
	return &batch.Call{Script: inspectScript, Timeout: s.requestTimeout(), FirstKeyOK: true, Alone: true}
}

// readAnswer interprets the result of acquire.lua, extend.lua or release.lua.
func readAnswer(call *batch.Call, result batch.Result) answer {
	if result.Err != nil {
		return answer{outcome: failed, err: result.Err, permanent: batch.Permanent(result.Err) || batch.Full(result.Err)}
	}
	var reply [3]int64
	if list, ok := result.Reply.([]any); ok {
		for i := range min(len(list), len(reply)) {
			reply[i], _ = list[i].(int64)
		}
	} else {
		reply[0], _ = result.Reply.(int64)
	}
	switch {
	case reply[0] != 1:
		return answer{outcome: refused, nextLapse: time.Duration(reply[1]) * time.Millisecond, arrival: reply[2]}
	case result.Acks < call.Replicas:
		err := fmt.Errorf("%w: %d of %d", ErrNotReplicated, result.Acks, call.Replicas)
		return answer{outcome: failed, err: err, permanent: true}
	default:
		return answer{outcome: done, fence: reply[1], flagged: reply[2] == 1}
	}
}
