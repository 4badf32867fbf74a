package claim

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/watchlock/watchlock/internal/protocol"
	"github.com/watchlock/watchlock/internal/vote"
)

// A Counting says how long a ballot waits for a quorum's slower servers.
type Counting struct {
	// TieWait is how long to wait for the rest, on top of the time taken so far,
	// when a majority has replied without agreeing. Zero means until each has
	// replied or timed out. Without the wait, a stray key on a fast server would
	// block the lock. Without a bound on it, a frozen server would.
	TieWait time.Duration
	// WaitForAll puts off any outcome but Won until every server has replied, so
	// that the caller knows which of them to give back.
	WaitForAll bool
}

// A ballot collects the servers' replies to one request, and calls decide once.
type ballot struct {
	sent   time.Time
	decide func(Reply)
	*count // nil if there is only one reply to collect
}

type count struct {
	Counting
	rule vote.Rule
	// oneRival makes refusals count as Lost only if a majority name the same holder.
	// Otherwise they come from contenders who have split the vote.
	oneRival bool
	// splitFails is for a takeover, which has no contenders: a split means that a server failed.
	splitFails bool

	mu      sync.Mutex
	replies []Reply
	timer   *time.Timer // set while a tie is being waited out
	decided bool
}

func newBallot(rule vote.Rule, counting Counting, decide func(Reply)) ballot {
	b := ballot{sent: time.Now(), decide: decide}
	if rule.Servers > 1 {
		b.count = &count{Counting: counting, rule: rule, replies: make([]Reply, 0, rule.Servers)}
	}
	return b
}

func (b ballot) add(reply Reply) {
	if b.count == nil {
		reply.Sent = b.sent
		b.decide(reply)
		return
	}
	b.settle(func() vote.Outcome {
		b.replies = append(b.replies, reply)
		return b.outcome()
	})
}

// settle runs tally under the mutex, and announces the first outcome that it reaches.
func (b ballot) settle(tally func() vote.Outcome) {
	outcome := vote.Pending
	b.mu.Lock()
	if !b.decided {
		outcome = tally()
		if b.decided = outcome != vote.Pending; b.decided && b.timer != nil {
			b.timer.Stop()
		}
	}
	b.mu.Unlock()
	if outcome != vote.Pending {
		b.decide(b.sum(outcome)) // nothing changes the replies of a decided ballot
	}
}

// outcome needs the mutex.
func (b ballot) outcome() vote.Outcome {
	yes, no, failed := b.tally(vote.Won), b.tally(vote.Lost), b.tally(vote.Failed)
	allReplied := len(b.replies) == b.rule.Servers
	outcome := b.rule.Decide(yes, no, failed)
	if outcome == vote.Lost && b.oneRival && mostOfOne(b.rivals()) < b.rule.Need {
		if outcome = vote.Pending; allReplied {
			outcome = vote.Split
		}
	}
	if outcome != vote.Won && b.WaitForAll && !allReplied {
		return vote.Pending
	}
	if outcome == vote.Pending && yes+no >= b.rule.Need && b.TieWait > 0 && b.timer == nil {
		b.timer = time.AfterFunc(b.TieWait+time.Since(b.sent), func() {
			b.settle(func() vote.Outcome { return vote.Split })
		})
	}
	return outcome
}

func (b ballot) tally(outcome vote.Outcome) (n int) {
	for i := range b.replies {
		if b.replies[i].Outcome == outcome {
			n++
		}
	}
	return n
}

func (b ballot) rivals() (tokens []string) {
	for i := range b.replies {
		if b.replies[i].Outcome == vote.Lost {
			tokens = append(tokens, protocol.Unmarked(b.replies[i].Holder))
		}
	}
	return tokens
}

// mostOfOne returns how often the commonest token occurs.
func mostOfOne(tokens []string) (most int) {
	seen := map[string]int{}
	for _, token := range tokens {
		seen[token]++
		most = max(most, seen[token])
	}
	return most
}

// sum returns the one reply that stands for all.
func (b ballot) sum(outcome vote.Outcome) Reply {
	sum := Reply{Outcome: outcome, Sent: b.sent}
	sum.OK, sum.RetryIn = outcome == vote.Won, protocol.Never
	var failures []Reply
	for _, reply := range b.replies {
		sum.Revoked = sum.Revoked || reply.Revoked
		sum.MayHaveRun = sum.MayHaveRun || reply.MayHaveRun || reply.OK && !sum.OK
		switch reply.Outcome {
		case vote.Lost:
			sum.RetryIn = min(sum.RetryIn, reply.RetryIn)
		case vote.Failed:
			failures = append(failures, reply)
		}
	}
	if b.oneRival {
		sum.Rivals = b.rivals()
	}
	switch outcome {
	case vote.Split:
		sum.Err = fmt.Errorf("%d of %d servers agreed, and %d must", b.tally(vote.Won), b.rule.Servers, b.rule.Need)
		if b.splitFails {
			sum.Outcome = vote.Failed
		}
	case vote.Failed:
		// The worst few could be done without, so the next one says how soon a retry can win.
		slices.SortStableFunc(failures, func(a, b Reply) int { return int(b.Failure - a.Failure) })
		deciding := failures[b.rule.Spare()]
		sum.Failure, sum.Err = deciding.Failure, fmt.Errorf("%d of %d servers failed: %w", len(failures), b.rule.Servers, deciding.Err)
	}
	return sum
}
