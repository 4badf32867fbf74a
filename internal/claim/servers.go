package claim

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watchlock/watchlock/internal/batch"
	"github.com/watchlock/watchlock/internal/tasks"
	"github.com/watchlock/watchlock/internal/vote"
)

// minorityWait is how long Wait goes on for a minority of the servers alone.
const minorityWait = 250 * time.Millisecond

// Servers are the independent deployments that vote on each request.
type Servers struct {
	Senders []*batch.Sender
	Rule    vote.Rule

	tasks   []tasks.Group // the work in the background, for each server
	closing context.Context
}

// NewServers does no I/O. When closing ends, work in the background winds down.
func NewServers(closing context.Context, clients []redis.UniversalClient) (*Servers, error) {
	s := &Servers{Rule: vote.Majority(len(clients)), tasks: make([]tasks.Group, len(clients)), closing: closing}
	for i, client := range clients {
		sender, err := batch.NewSender(client, &s.tasks[i], closing.Done())
		if err != nil {
			return nil, err
		}
		s.Senders = append(s.Senders, sender)
	}
	return s, nil
}

// send never uses the caller's goroutine on a quorum, whose servers are asked side by side.
func (s *Servers) send(server int, request *batch.Request, inline bool) {
	if inline && len(s.Senders) == 1 {
		s.Senders[server].SendInline(request)
	} else {
		s.Senders[server].Send(request)
	}
}

// Tasks returns the group in which to count work that waits on one server.
func (s *Servers) Tasks(server int) *tasks.Group { return &s.tasks[server] }

// Wait reports whether the work in the background ended within the limit. It
// does not wait long for a minority, whose requests time out by themselves.
func (s *Servers) Wait(limit time.Duration) bool {
	var majorityDone time.Time
	for began := time.Now(); ; {
		busy := 0
		for i := range s.tasks {
			if !s.tasks[i].Wait(10 * time.Millisecond) {
				busy++
			}
		}
		switch {
		case busy == 0:
			return true
		case busy > s.Rule.Spare():
			if time.Since(began) >= limit {
				return false
			}
		case majorityDone.IsZero():
			majorityDone = time.Now()
		case time.Since(majorityDone) >= minorityWait:
			return true
		}
	}
}
