package watchlock

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/watchlock/watchlock/internal/backoff"
	"github.com/watchlock/watchlock/internal/claim"
	"github.com/watchlock/watchlock/internal/limits"
	"github.com/watchlock/watchlock/internal/protocol"
)

// settings are options that have been checked. They never change, so locks share them.
type settings struct {
	options
	terms   *claim.Terms
	invalid error // why no lock with these settings can be taken
}

func defaultOptions() options {
	host, _ := os.Hostname() // the label is only a courtesy to operators
	return options{ttl: limits.DefaultTTL, poll: limits.DefaultPoll, label: host + ":" + strconv.Itoa(os.Getpid())}
}

func newSettings(m *Manager, base options, opts []Option) *settings {
	s := &settings{options: base}
	for _, apply := range opts {
		if apply == nil {
			s.nilOption = true
		} else {
			apply(&s.options)
		}
	}
	if !s.graceSet {
		s.grace = limits.DefaultGrace(s.ttl)
	}
	s.invalid = errors.Join(s.check(), m.checkSupport(s.options))
	s.terms = claim.NewTerms(m.servers, s.ttl, s.minHold, s.replicas, m.quorum)
	return s
}

func (s *settings) check() error {
	err := errors.Join(
		checkDuration("WithTTL", s.ttl, limits.MinTTL),
		checkDuration("WithPollInterval", s.poll, limits.MinDuration))
	optional := func(option string, d time.Duration) {
		if d != 0 {
			err = errors.Join(err, checkDuration(option, d, limits.MinDuration))
		}
	}
	optional("WithMinHold", s.minHold)
	optional("WithMaxHold", s.maxHold)
	optional("WithMaxWait", s.maxWait)
	optional("WithProgressTimeout", s.stallAfter)
	switch {
	case err != nil:
		return err
	case s.nilOption:
		return errors.New("an Option is nil")
	case s.grace <= 0:
		return fmt.Errorf("WithGrace(%v): the grace must be positive, or the holder would not hear first", s.grace)
	case s.fixed && s.grace >= s.ttl:
		return fmt.Errorf("WithGrace(%v): the grace must be shorter than the TTL of %v", s.grace, s.ttl)
	case !s.fixed && s.grace > limits.MaxGrace(s.ttl):
		return fmt.Errorf("WithGrace(%v): a grace above half the TTL of %v leaves no time to renew", s.grace, s.ttl)
	case s.replicas < 0:
		return fmt.Errorf("WithReplicas(%d): the number must not be negative", s.replicas)
	case len(s.label) > limits.MaxLabelBytes:
		return fmt.Errorf("WithLabel: the label has %d bytes, and the most is %d", len(s.label), limits.MaxLabelBytes)
	case len(s.group) > limits.MaxLabelBytes:
		return fmt.Errorf("WithName: the name has %d bytes, and the most is %d", len(s.group), limits.MaxLabelBytes)
	case slices.ContainsFunc(s.observers, func(o Observer) bool { return o == nil }):
		return errors.New("WithObserver: the observer is nil")
	}
	return nil
}

func checkDuration(option string, d, least time.Duration) error {
	switch {
	case d < least:
		return fmt.Errorf("%s(%v): the least is %v; a bare number counts nanoseconds, so write 30*time.Second", option, d, least)
	case d > limits.MaxDuration:
		return fmt.Errorf("%s(%v): the most is ten years", option, d)
	}
	return nil
}

func (s *settings) newToken() (string, error) {
	if s.tokenFunc == nil {
		return protocol.NewToken(s.label)
	}
	token := s.tokenFunc()
	if err := protocol.CheckToken(token); err != nil {
		return "", fmt.Errorf("WithTokenFunc: %w", err)
	}
	return token, nil
}

// leaseDuration is how long a lease lasts from the sending of its acquire or renewal.
func (s *settings) leaseDuration() time.Duration { return s.ttl - s.grace }

func (s *settings) renewEvery() time.Duration { return s.ttl / 3 }

// retryInterval is the longest pause between the tries of a request that is failing.
func (s *settings) retryInterval() time.Duration { return min(s.ttl/10, time.Second) }

func (s *settings) requestTimeout() time.Duration { return limits.RequestTimeout(s.ttl) }
func (s *settings) callTimeout() time.Duration    { return limits.CallTimeout(s.ttl) }

// longTieWait is how long a quorum's slow servers get to break a tie, at most.
func (s *settings) longTieWait() time.Duration { return s.requestTimeout() / 2 }

// pollPause returns a pause that averages the poll interval. It is random, so
// that pollers do not fall into step.
func (s *settings) pollPause() time.Duration { return s.poll/2 + backoff.Random(s.poll) }

// mustConfirm reports whether a hand-off only reserves the key, because it
// neither sets the full TTL, nor mints a fence, nor waits for replicas.
func (s *settings) mustConfirm() bool {
	return s.fencing || s.replicas > 0 || s.minHold > 0 || s.fixed
}

// placeTTL is how long a place in the queue lasts without a refresh.
func (s *settings) placeTTL() time.Duration {
	if s.mustConfirm() {
		return min(s.ttl, limits.DefaultTTL) // a long fixed lease need not make a dead waiter long
	}
	return s.ttl
}

// window is how long a waiter may be silent before it counts as absent, and how
// long a hand-off to it lasts. It outlasts a poll that is missed and a slow one
// after that, and by default is just under three seconds.
func (s *settings) window() time.Duration {
	return min(2*max(s.poll, limits.DefaultPoll)+750*time.Millisecond, s.placeTTL())
}
